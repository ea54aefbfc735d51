//! Lists with an entry for each resource. A few bytes in a frame can take many in memory.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

const MOST: usize = 1024;

struct Few<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Few<T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "at most {MOST} resources")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Vec<T>, A::Error> {
        let mut list = Vec::new();
        while let Some(entry) = sequence.next_element()? {
            if list.len() == MOST {
                return Err(Error::invalid_length(MOST + 1, &self));
            }
            list.push(entry);
        }
        Ok(list)
    }
}

pub fn deserialize<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    deserializer.deserialize_seq(Few(PhantomData))
}

#[cfg(test)]
mod tests {
    use super::super::commit::Report;
    use super::super::{encode_frame, read_frame};

    #[test]
    fn a_longer_list_is_refused() {
        let decodes = |count| {
            let unsettled = vec![String::new(); count];
            let frame = encode_frame(&Report {
                unsettled,
                ..Report::default()
            });
            read_frame::<Report>(&mut &frame.unwrap()[..]).is_ok()
        };
        assert_eq!([super::MOST, super::MOST + 1].map(decodes), [true, false]);
    }
}
