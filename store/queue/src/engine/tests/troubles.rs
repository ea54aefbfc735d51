//! What conflicts, outages, a restored store and a wrong clock do to requests.

use multitrans_protocol::ErrorKind;
use multitrans_queue_protocol::commit::{Cause, CommitReport};
use multitrans_queue_protocol::{Settlement, XaCall, XaEnd};

use super::transactions::{SHELL, backed_out};
use super::*;
use crate::coordinator::Resolution;
use crate::engine::conflicts::MAX_CONFLICTS;

const DAY: u64 = 86_400_000;

fn one_at_a_time() -> Fixture {
    Fixture::new(|config, _| config.classes.get_mut("default").unwrap().durable_shells = 1)
}

impl Fixture {
    fn next_job(&mut self) -> DeliveryJob {
        self.commit();
        while self.jobs.is_empty() {
            self.sleep();
        }
        self.job()
    }

    fn back_out(&mut self, job: &DeliveryJob, cause: Cause) {
        self.begin(job.token);
        self.engine().finish(SHELL, &backed_out(cause)).unwrap();
        self.end(job, DeliveryOutcome::Failed("abend".into()));
    }

    fn complete(&mut self) -> Vec<u8> {
        let job = self.next_job();
        self.end(&job, DeliveryOutcome::Replied(Vec::new()));
        job.data
    }

    fn put_numbered(&mut self, numbers: std::ops::Range<u8>) -> Vec<RequestId> {
        let put = |number| {
            let later = self.engine().now() + 1;
            self.engine().advance(later).unwrap();
            let put = self
                .engine()
                .put(0, Scope::Alone, user(1), "T".into(), None, vec![number]);
            put.unwrap().id
        };
        numbers.map(put).collect()
    }
}

#[test]
fn order_and_age_outlast_outages_and_conflicts() {
    let mut fixture = one_at_a_time();
    let (ids, put_at) = (fixture.put_numbered(0..8), fixture.engine().now() - 7);
    for cause in [Cause::Outage, Cause::Conflict].repeat(6) {
        let job = fixture.next_job();
        assert_eq!(job.data, [0]);
        fixture.back_out(&job, cause);
    }
    let overdue = fixture.engine().status().unwrap().backlogs[0].overdue;
    assert_eq!(overdue.as_millis() as u64, fixture.engine().now() - put_at);
    assert_eq!(
        [(); 8].map(|()| fixture.complete()[0]),
        [0, 1, 2, 3, 4, 5, 6, 7]
    );
    assert_eq!(fixture.get(1, ids[0]).info.failures, 0);
}

#[test]
fn a_request_that_conflicts_for_ever_ends() {
    let mut fixture = one_at_a_time();
    let (id, mut waits) = (fixture.put(1, "T"), Vec::new());
    for round in 0..MAX_CONFLICTS {
        if round % 10 == 5 {
            let job = fixture.next_job();
            fixture.back_out(&job, Cause::Outage);
            assert!(
                fixture
                    .engine()
                    .warning()
                    .unwrap()
                    .contains("for T wait for a database")
            );
        }
        let (before, job) = (fixture.engine().now(), fixture.next_job());
        waits.push(fixture.engine().now() - before);
        assert_eq!(fixture.get(1, id).info.failures, 0);
        fixture.back_out(&job, Cause::Conflict);
    }
    let info = fixture.get(1, id).info;
    assert_eq!(info.state, RequestState::Dead);
    assert!(info.error.unwrap().contains("100 conflicts in a row"));
    waits.sort();
    waits.dedup();
    assert!(waits.len() > 30, "no jitter: {waits:?}");
}

#[test]
fn requests_that_rest_after_conflicts_hold_up_no_other_user() {
    let mut fixture = one_at_a_time();
    for uid in 1..6 {
        fixture.put(uid, "T");
        let job = fixture.job();
        assert_eq!(job.owner, user(uid));
        fixture.back_out(&job, Cause::Conflict);
    }
}

#[test]
fn a_transaction_that_only_reads_consumes_nothing() {
    let mut fixture = one_at_a_time();
    let id = fixture.put(1, "T");
    for ending in [
        DeliveryOutcome::Failed("killed".into()),
        DeliveryOutcome::Replied(b"reply".into()),
    ] {
        let job = fixture.next_job();
        fixture.begin(job.token);
        fixture.engine().decide(SHELL, Vec::new(), None).unwrap();
        fixture
            .engine()
            .finish(SHELL, &CommitReport::default())
            .unwrap();
        fixture.end(&job, ending);
    }
    let request = fixture.get(1, id);
    assert_eq!(
        (request.info.failures, request.bytes),
        (1, Some(b"reply".into()))
    );
}

#[test]
fn a_consumers_rollback_counts_and_lets_the_next_request_through() {
    let mut fixture = Fixture::new(|_, _| {});
    let [poison, next] = [1, 1].map(|uid| fixture.put(uid, "C"));
    let xid = Xid::new(1, "g", "b").unwrap();
    for expected in [poison, next] {
        fixture.xa(1, super::xa::start(&xid)).unwrap();
        let taken = fixture
            .engine()
            .take(1, Scope::XaBranch, &user(1), "C", None);
        assert_eq!(taken.unwrap().unwrap().info.id, expected);
        fixture
            .engine()
            .take_within(1, Scope::XaBranch, expected)
            .unwrap();
        fixture
            .xa(1, XaCall::End(xid.clone(), XaEnd::Success))
            .unwrap();
        fixture.xa(1, XaCall::Rollback(xid.clone())).unwrap();
    }
    let info = fixture.get(1, poison).info;
    assert_eq!(info.failures, 1);
    assert!(info.due_ms >= fixture.engine().now() + 1000);
}

#[test]
fn a_resource_joins_only_while_recovery_reaches_it() {
    let mut fixture = Fixture::new(|_, _| {});
    fixture.engine().scans.insert("db".into(), Scan::default());
    fixture.begin(0);
    let (waiter, woken) = waiter();
    fixture.engine().await_scan(SHELL, "db", waiter);
    fixture
        .engine()
        .scan_ended("db", Some("no such role".into()));
    fixture.commit();
    woken.try_recv().unwrap();
    let refused = refusal(fixture.engine().admit_resource(SHELL, "db"));
    assert_eq!(refused.kind(), ErrorKind::TryLater);
    assert!(refused.detail().contains("no such role"));
    assert!(fixture.engine().warning().unwrap().contains("no such role"));
    fixture.engine().resolutions("db", &[]).unwrap();
    fixture.engine().scan_ended("db", None);
    fixture.engine().admit_resource(SHELL, "db").unwrap();
    assert_eq!(fixture.engine().warning(), None);
}

/// Overwrites the files in place, as the rollback of a disk's snapshot does.
#[test]
fn a_store_that_went_back_in_time_holds_the_request_until_an_operator_decides() {
    for settlement in [Settlement::Commit, Settlement::Rollback] {
        let mut fixture = one_at_a_time();
        let (id, job) = (fixture.put(1, "T"), fixture.job());
        let files = ["queue.last-run", "queue/store.db", "queue/store.db-wal"];
        let files = files.map(|file| fixture.config.state_dir.join(file));
        let snapshot = files.clone().map(|file| std::fs::read(file).unwrap());
        fixture.put(2, "C");
        fixture.commit();
        let xid = fixture.begin(job.token);
        fixture.decide(None).unwrap();
        fixture.commit();
        fixture.engine = None;
        for (file, bytes) in files.iter().zip(snapshot) {
            std::fs::write(file, bytes).unwrap();
        }
        fixture.crash();

        let again = fixture.job();
        fixture.begin(again.token);
        assert_eq!(fixture.resolution(&xid), Resolution::AskOperator);
        assert_eq!(refusal(fixture.decide(None)).kind(), ErrorKind::RolledBack);
        fixture.engine().close_session(SHELL).unwrap();
        fixture.end(&again, DeliveryOutcome::Failed("refused".into()));
        assert!(fixture.jobs.is_empty());
        let [line] = fixture.engine().in_doubt(&caller(0)).try_into().unwrap();
        assert!(
            line.detail.ends_with(&format!("request {id} of T is held")),
            "{line:?}"
        );
        assert!(fixture.get(1, id).info.holder.unwrap().contains(&line.name));

        fixture.engine().settle(&line.name, settlement).unwrap();
        fixture.commit();
        let delivered = fixture.jobs.len();
        fixture.crash();
        let expected = match settlement {
            Settlement::Commit => (Resolution::Commit, Some(RequestState::Done), 0),
            _ => (Resolution::Rollback, Some(RequestState::Waiting), 1),
        };
        assert_eq!(
            (fixture.resolution(&xid), fixture.state(id), delivered),
            expected
        );
    }
}

#[test]
fn a_clock_that_is_wrong_at_the_start_does_no_lasting_harm() {
    for error in [3 * DAY as i64, -(DAY as i64)] {
        let mut fixture = one_at_a_time();
        let old = fixture.put_numbered(0..3);
        fixture.complete();
        let right = fixture.engine().now() + 60_000;
        fixture.open_at(right.strict_add_signed(error));
        let new = fixture.put_numbered(3..6);
        assert_eq!(fixture.complete(), [1]);
        let later = fixture.engine().now() + 10_000;
        fixture.engine().advance(later).unwrap();
        fixture.commit();

        fixture
            .engine()
            .set_clock(later.strict_sub_signed(error))
            .unwrap();
        assert_eq!(fixture.get(1, new[0]).info.submitted_ms, right + 1);
        let before = fixture.engine().now();
        assert_eq!([(); 4].map(|()| fixture.complete()[0]), [2, 3, 4, 5]);
        assert_eq!(fixture.engine().now(), before);
        fixture.crash();
        fixture.commit();
        for id in old.iter().chain(&new) {
            assert_eq!(fixture.state(*id), Some(RequestState::Done));
        }
        assert!((23..=24).contains(&(fixture.sleep() / 3_600_000)));
        assert_eq!(fixture.state(old[0]), None);
    }
}

#[test]
fn requests_that_a_wrong_clock_dated_tomorrow_run_today() {
    let mut fixture = one_at_a_time();
    let today = fixture.engine().now();
    fixture.open_at(today + DAY);
    fixture.put_numbered(0..2);
    fixture.commit();
    fixture.open_at(today);
    let new = fixture.put_numbered(2..3);
    assert_eq!(fixture.get(1, new[0]).info.submitted_ms, today + 1);
    assert_eq!([(); 3].map(|()| fixture.complete()[0]), [0, 1, 2]);
    assert_eq!(fixture.engine().now(), today + 1);
}

/// The tests that are repeated on the shared store.
pub const ALL: &[fn()] = &[
    order_and_age_outlast_outages_and_conflicts,
    a_request_that_conflicts_for_ever_ends,
    a_transaction_that_only_reads_consumes_nothing,
    a_consumers_rollback_counts_and_lets_the_next_request_through,
    requests_that_a_wrong_clock_dated_tomorrow_run_today,
];
