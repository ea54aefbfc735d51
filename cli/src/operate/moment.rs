//! Reads the times that `usage` takes, as seconds since the Unix epoch.

use std::ops::Range;
use std::time::{SystemTime, UNIX_EPOCH};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
/// Supplies what a shorter date leaves out.
const EARLIEST: &str = "1970-01-01T00:00:00";

/// The start of a month, day or hour, a time of day, or a duration before now.
pub fn moment(text: &str) -> Result<u64, String> {
    let ago = || {
        // Without a unit, `0` would pass as now.
        let ago = humantime::parse_duration(text)
            .ok()
            .filter(|_| text != "0")?;
        Some(seconds(SystemTime::now()).saturating_sub(ago.as_secs()))
    };
    start(text).or_else(ago).ok_or_else(|| {
        "give a time in UTC, as 2027-01, 2027-01-31 or 2027-01-31T23:00, \
         or how long ago, as 12h or 7d"
            .to_owned()
    })
}

/// A whole month, day or hour, spelled as `usage` prints it.
pub fn period(text: &str) -> Result<Range<u64>, String> {
    let whole = |start| match text.len() {
        7 => {
            let next_month = super::format::time(start + 31 * DAY);
            Some(start..self::start(&next_month[..7])?)
        }
        10 => Some(start..start + DAY),
        13 => Some(start..start + HOUR),
        _ => None,
    };
    start(text).and_then(whole).ok_or_else(|| {
        "give a month, day or hour in UTC, as 2027-01, 2027-01-31 or 2027-01-31T23".to_owned()
    })
}

fn start(text: &str) -> Option<u64> {
    let text = text.to_ascii_uppercase();
    let text = text.strip_suffix('Z').unwrap_or(&text);
    let rest = match text.len() {
        length @ (7 | 10 | 13 | 16 | 19) => &EARLIEST[length..],
        _ => return None,
    };
    let time = humantime::parse_rfc3339_weak(&format!("{text}{rest}"));
    time.ok().map(seconds)
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW_YEAR_2027: u64 = 1_798_761_600;

    #[test]
    fn reads_each_precision_and_durations() {
        assert_eq!(moment("2027-01"), Ok(NEW_YEAR_2027));
        assert_eq!(moment("2027-01-02"), Ok(NEW_YEAR_2027 + DAY));
        assert_eq!(moment("2027-01-01t03"), Ok(NEW_YEAR_2027 + 3 * HOUR));
        assert_eq!(moment("2027-01-01 00:01"), Ok(NEW_YEAR_2027 + 60));
        assert_eq!(moment("2027-01-01T00:00:05Z"), Ok(NEW_YEAR_2027 + 5));
        let week_ago = moment("7d").unwrap();
        assert!((seconds(SystemTime::now()) - week_ago).abs_diff(7 * DAY) < HOUR);
    }

    #[test]
    fn refuses_what_it_could_only_guess_at() {
        let zoned = "2027-01-01T00:00:00+02:00";
        for text in [
            "",
            "0",
            "2027",
            "2027-1-1",
            "2027-02-30",
            "01/02/2027",
            "2027-é",
            zoned,
        ] {
            assert!(moment(text).is_err(), "{text}");
        }
        assert!(period("2027-01-01T00:30").is_err());
    }

    #[test]
    fn a_period_ends_where_the_next_starts() {
        let pairs = [
            ("2027-01", "2027-02"),
            ("2027-02", "2027-03"),
            ("2027-12", "2028-01"),
            ("2028-02-29", "2028-03-01"),
            ("2027-01-31T23", "2027-02-01T00"),
        ];
        for (this, next) in pairs {
            assert_eq!(
                period(this),
                Ok(moment(this).unwrap()..moment(next).unwrap())
            );
        }
    }
}
