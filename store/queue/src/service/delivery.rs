//! Delivers a durable request, as one more caller of its TP.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use multitrans_protocol::control::Principal;
use multitrans_protocol::{ErrorKind, Result};
use multitrans_queue_protocol::MAX_DATA;
use multitrans_sdk::internal::{AllocateExt, Options};
use multitrans_sdk::{Allocate, Conversation, State};

use super::audit::refused_delivery;
use super::shared::Shared;
use crate::engine::{DeliveryJob, DeliveryOutcome};

pub async fn deliver(shared: Arc<Shared>, job: Box<DeliveryJob>) {
    let admitted = shared.readmit(&job.owner, &job.tp).await;
    if let Err(refusal) = &admitted {
        shared
            .auditor
            .record(refused_delivery(&job.owner, &job.tp, refusal))
            .await;
    }
    match admitted {
        Ok(admitted) => {
            job.profile.get_or_init(|| admitted.profile);
            tokio::task::spawn_blocking(move || {
                let ending = converse(&shared, &job).map_or_else(failure, DeliveryOutcome::Replied);
                if matches!(ending, DeliveryOutcome::Failed(_)) {
                    shared.scheduler.confirm_alive_blocking();
                }
                record(&shared, &job, ending);
            });
        }
        Err(refusal) if refusal.kind() == ErrorKind::NotAllowed => {
            record(&shared, &job, DeliveryOutcome::Refused(refusal.to_string()))
        }
        Err(refusal) => record(&shared, &job, DeliveryOutcome::NotRun(refusal.to_string())),
    }
}

fn record(shared: &Shared, job: &DeliveryJob, ending: DeliveryOutcome) {
    let ending = match ending {
        // Stopping cuts conversations short, and shuts new shells out of transactions.
        DeliveryOutcome::Failed(reason) if shared.draining.load(Ordering::Relaxed) => {
            DeliveryOutcome::NotRun(reason)
        }
        other => other,
    };
    let token = job.token;
    shared
        .engine
        .tell(move |engine| engine.conversation_ended(token, ending));
}

fn failure(error: multitrans_protocol::Error) -> DeliveryOutcome {
    match error.kind() {
        ErrorKind::NotAllowed => DeliveryOutcome::Refused(error.to_string()),
        ErrorKind::LinkLost | ErrorKind::System => DeliveryOutcome::NotRun(error.to_string()),
        kind if kind.never_ran() => DeliveryOutcome::NotRun(error.to_string()),
        _ => DeliveryOutcome::Failed(error.to_string()),
    }
}

fn converse(shared: &Shared, job: &DeliveryJob) -> Result<Vec<u8>> {
    let user = shared.on_behalf_of(&job.owner).acting_for;
    let options = Options {
        tag: job.token,
        ..Options::default()
    };
    let allocate = Allocate::tp(&job.tp)
        .with_principal(user.map_or(Principal::Myself, Principal::User))
        .with_options(options);
    let mut conversation = shared.client.allocate(allocate)?;
    conversation.send(&job.data)?;
    let reply = receive_reply(&mut conversation)?;
    // A TP that has given the turn back may finish with the request before it hears our answer.
    if conversation.state() != State::Reset
        && let Err(error) = conversation.deallocate()
        && error.kind() != ErrorKind::Deallocated
    {
        return Err(error);
    }
    Ok(reply)
}

fn receive_reply(conversation: &mut Conversation) -> Result<Vec<u8>> {
    let (mut reply, mut buffer) = (Vec::new(), [0; 8 << 10]);
    loop {
        let received = conversation.receive_piece(&mut buffer)?;
        reply.extend_from_slice(&buffer[..received.length]);
        if reply.len() > MAX_DATA {
            let reason = format!(
                "the reply to a durable request is over {} MiB",
                MAX_DATA >> 20
            );
            conversation.abend(&reason);
            return Err(ErrorKind::Abended.because(reason));
        }
        if received.status.is_some() {
            return Ok(reply);
        }
    }
}
