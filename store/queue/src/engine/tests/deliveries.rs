use std::time::Duration;

use multitrans_profiles::{OnFailure, OnSuccess};
use multitrans_protocol::ErrorKind;
use multitrans_queue_protocol::Filter;

use super::*;

fn replied() -> DeliveryOutcome {
    DeliveryOutcome::Replied(b"reply".to_vec())
}

#[test]
fn the_reply_reaches_its_owner_alone_and_then_expires() {
    let mut fixture = Fixture::new(|_, _| {});
    let (id, (waiter, receiver)) = (fixture.put(1, "T"), waiter());
    fixture.engine().get(9, &user(1), id, Some(waiter)).unwrap();
    let job = fixture.job();
    fixture
        .engine()
        .conversation_ended(job.token, replied())
        .unwrap();
    assert!(receiver.try_recv().is_err(), "it was told before the sync");
    fixture.commit();
    assert_eq!(
        receiver.try_recv().unwrap().unwrap().bytes.unwrap(),
        b"reply"
    );
    let successor = Owner {
        name: "successor".into(),
        ..user(1)
    };
    for other in [user(0), user(2), successor] {
        assert_eq!(
            refusal(fixture.engine().get(0, &other, id, None)).kind(),
            ErrorKind::NotFound
        );
    }
    assert_eq!(
        fixture.engine().inspect(&caller(1), id).unwrap().bytes,
        None
    );
    assert_eq!(fixture.sleep() / 3_600_000, 24);
    assert_eq!(
        (fixture.state(id), fixture.engine().next_work()),
        (None, None)
    );
}

#[test]
fn failures_back_off_and_end_as_a_dead_letter_that_can_be_retried() {
    let mut fixture =
        Fixture::new(|_, profile| profile.queue.max_retry_delay = Duration::from_secs(5));
    let id = fixture.put(1, "T");
    for delay in [1000..=1250, 2000..=2500, 4000..=5000, 5000..=5000, 0..=0] {
        let job = fixture.job();
        fixture.end(&job, DeliveryOutcome::Failed("boom".into()));
        assert!(
            delay.contains(&0) || (fixture.jobs.is_empty() && delay.contains(&fixture.sleep()))
        );
    }
    fixture.sleep();
    fixture.crash();
    let dead = fixture.engine().inspect(&caller(0), id).unwrap();
    assert_eq!(
        (dead.info.state, dead.info.failures),
        (RequestState::Dead, 5)
    );
    assert_eq!(
        (dead.info.error.unwrap(), dead.bytes.unwrap()),
        ("boom".into(), b"from 1".into())
    );
    let mut retry = |uid| {
        fixture
            .engine()
            .bulk_change(&caller(uid), BulkAction::Retry, &Filter::default(), 0)
            .unwrap()
            .0
    };
    assert_eq!([retry(2), retry(0)], [0, 1]);
    assert_eq!(fixture.job().data, b"from 1");
}

#[test]
fn on_failure_commit_consumes_and_on_success_keep_keeps() {
    let mut fixture = Fixture::new(|_, profile| {
        (profile.queue.on_failure, profile.queue.on_success) = (OnFailure::Commit, OnSuccess::Keep)
    });
    for (ending, state) in [
        (replied(), RequestState::Done),
        (DeliveryOutcome::Failed(String::new()), RequestState::Failed),
    ] {
        let (id, job) = (fixture.put(1, "T"), fixture.job());
        fixture.end(&job, ending);
        fixture.sleep();
        let kept = fixture.engine().inspect(&caller(1), id).unwrap();
        assert_eq!((kept.info.state, kept.bytes.is_some()), (state, true));
    }
}

#[test]
fn an_outage_counts_against_no_request_and_is_probed_by_one_at_a_time() {
    let mut fixture = Fixture::new(|_, profile| profile.queue.on_failure = OnFailure::Commit);
    let ids: Vec<_> = (0..40).map(|_| fixture.put(1, "T")).collect();
    fixture.commit();
    for pause in [100, 200, 400, 800, 1600, 3200, 5000, 5000] {
        while let Some(job) = fixture.jobs.pop_front() {
            fixture.end(&job, DeliveryOutcome::NotRun("down".into()));
        }
        assert_eq!((fixture.sleep(), fixture.jobs.len()), (pause, 1));
    }
    while let Some(job) = fixture.jobs.pop_front() {
        fixture.end(&job, replied());
    }
    for id in ids {
        let info = fixture.get(1, id).info;
        assert_eq!((info.state, info.failures), (RequestState::Done, 0));
    }
}

#[test]
fn a_backlog_runs_in_order_and_holds_another_user_up_for_one_turn() {
    let mut fixture =
        Fixture::new(|config, _| config.classes.get_mut("default").unwrap().durable_shells = 1);
    let mut put = |number: u32| {
        fixture.engine().put(
            0,
            Scope::Alone,
            user(1 + number % 2),
            "T".into(),
            None,
            number.to_be_bytes().into(),
        )
    };
    (0..600).for_each(|number| _ = put(number).unwrap());
    fixture.commit();
    fixture.crash();
    let (mut order, mut late_turn) = (Vec::new(), None);
    for turn in 0..601 {
        if turn == 300 {
            fixture.put(3, "T");
        }
        let job = fixture.job();
        fixture
            .engine()
            .conversation_ended(job.token, replied())
            .unwrap();
        match job.owner.uid {
            3 => late_turn = Some(turn),
            uid => order.push((uid, job.data)),
        }
    }
    assert!(late_turn.unwrap() <= 303, "{late_turn:?}");
    order.sort_by_key(|(uid, _)| *uid);
    assert!(order.is_sorted_by(|a, b| a < b));
}

#[test]
fn a_key_makes_a_put_harmless_until_its_result_is_gone() {
    let mut fixture = Fixture::new(|_, _| {});
    let put = |fixture: &mut Fixture, uid, data: &[u8]| {
        fixture.engine().put(
            0,
            Scope::Alone,
            user(uid),
            "T".into(),
            Some("k".into()),
            data.into(),
        )
    };
    let (first, job) = (put(&mut fixture, 1, b"x").unwrap(), fixture.job());
    fixture.end(&job, replied());
    fixture.crash();
    let again = put(&mut fixture, 1, b"x").unwrap();
    assert_eq!((again.id, again.repeated), (first.id, true));
    assert_eq!(
        refusal(put(&mut fixture, 1, b"y")).kind(),
        ErrorKind::Parameter
    );
    assert!(!put(&mut fixture, 2, b"x").unwrap().repeated);
    fixture.sleep();
    assert!(put(&mut fixture, 1, b"x").unwrap().id > first.id);
}

#[test]
fn a_full_user_is_refused_alone_until_they_make_room() {
    let mut fixture = Fixture::new(|config, _| config.queue.max_bytes_per_user = 1000);
    let put = |fixture: &mut Fixture, uid| {
        fixture
            .engine()
            .put(0, Scope::Alone, user(uid), "C".into(), None, vec![0; 600])
    };
    put(&mut fixture, 1).unwrap();
    fixture.commit();
    fixture.crash();
    assert_eq!(
        refusal(put(&mut fixture, 1)).kind(),
        ErrorKind::LimitReached
    );
    let others = put(&mut fixture, 2).unwrap().id;
    let mut purge = |state| {
        fixture
            .engine()
            .bulk_change(
                &caller(1),
                BulkAction::Purge,
                &Filter {
                    state,
                    ..Filter::default()
                },
                0,
            )
            .unwrap()
            .0
    };
    assert_eq!([purge(None), purge(Some(RequestState::Waiting))], [0, 1]);
    put(&mut fixture, 1).unwrap();
    assert_eq!(fixture.state(others), Some(RequestState::Waiting));
}

/// The tests that are repeated on the shared store.
pub const ALL: &[fn()] = &[
    the_reply_reaches_its_owner_alone_and_then_expires,
    failures_back_off_and_end_as_a_dead_letter_that_can_be_retried,
    on_failure_commit_consumes_and_on_success_keep_keeps,
    an_outage_counts_against_no_request_and_is_probed_by_one_at_a_time,
    a_backlog_runs_in_order_and_holds_another_user_up_for_one_turn,
    a_key_makes_a_put_harmless_until_its_result_is_gone,
    a_full_user_is_refused_alone_until_they_make_room,
];

#[test]
fn a_user_whose_replies_overflow_their_quota_waits_until_they_expire() {
    let mut fixture = Fixture::new(|config, _| config.queue.max_bytes_per_user = 1000);
    let [_, second] = [1, 1].map(|uid| fixture.put(uid, "T"));
    let jobs = [fixture.job(), fixture.job()];
    fixture.end(&jobs[0], DeliveryOutcome::Replied(vec![0; 2000]));
    fixture.end(&jobs[1], DeliveryOutcome::Failed("not yet".into()));
    fixture.sleep();
    assert!(fixture.jobs.is_empty());
    fixture.put(2, "T");
    assert_eq!(fixture.job().owner, user(2));
    assert_eq!((fixture.sleep() + 1250) / 3_600_000, 24);
    assert_eq!(
        (fixture.job().owner, fixture.state(second)),
        (user(1), Some(RequestState::Held))
    );
}

#[test]
fn by_default_a_backlog_has_32_deliveries_under_way() {
    let mut fixture = Fixture::new(|_, _| {});
    (0..100).for_each(|number| _ = fixture.put(1 + number % 10, "T"));
    fixture.commit();
    assert_eq!(fixture.jobs.len(), 32);
}
