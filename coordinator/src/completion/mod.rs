//! Performs the steps that the [protocol](crate::protocol) chooses for a transaction's owner.

mod decide;
mod phase_two;

use std::time::Duration;

use tokio::time::Instant;

use crate::coordinator::Shared;
use crate::lane::Turn;
use crate::log::Entry;
use crate::protocol::Decision;
use crate::supervisor::{Enlisted, Ledger, Reply};
use crate::telemetry::{note_outcome, note_phase};
use crate::{Backoff, Error, ResourceError};

pub(crate) struct Completion<'a> {
    shared: &'a Shared,
    ledger: &'a Ledger,
    branches: Vec<Enlisted>,
    /// The branches that voted yes, as the commit row names them.
    entries: Vec<Entry>,
    /// Whether the commit row is an operator's.
    is_overruled: bool,
    /// The first thing that went wrong.
    cause: Option<Error>,
    /// Taken when the caller is answered, which may be before the transaction is finished.
    reply: Option<Reply>,
    /// Holds back the lane's later transactions until this one is finished.
    turn: Option<Turn>,
}

impl<'a> Completion<'a> {
    pub(crate) fn new(shared: &'a Shared, ledger: &'a Ledger) -> Self {
        if let Some(lane) = &ledger.lane {
            // A connection that was kept for this transaction, and that it did not use.
            lane.let_go();
        }
        Self {
            shared,
            ledger,
            branches: ledger.seal(),
            entries: Vec::new(),
            is_overruled: false,
            cause: None,
            reply: None,
            turn: None,
        }
    }

    pub(crate) async fn commit(mut self, reply: Reply) {
        self.reply = Some(reply);
        note_phase!("work", self.ledger.deadline - self.ledger.timeout);
        let (decision, states) = self.decide().await;
        let decided_at = Instant::now();
        match decision {
            Some(Decision::Commit) => {
                note_outcome!(self.ledger.span, "committed");
                self.commit_branches(&states).await;
                note_phase!("commit", decided_at);
            }
            Some(Decision::Abort) => {
                note_outcome!(self.ledger.span, "rolled_back");
                Box::pin(self.roll_back_branches(&states)).await;
                self.answer(Decision::Abort).await;
            }
            None => {}
        }
        self.shared.lease.close_transaction(self.ledger.id);
    }

    pub(crate) async fn roll_back(mut self) {
        note_outcome!(self.ledger.span, "rolled_back");
        self.roll_back_branches(&[]).await;
        self.shared.lease.close_transaction(self.ledger.id);
    }

    /// Runs the callbacks, and answers the caller unless it has been already.
    async fn answer(&mut self, decision: Decision) {
        self.ledger.announce(decision).await;
        let answer = match decision {
            Decision::Commit => Ok(()),
            Decision::Abort => {
                let cause = self.cause.take().unwrap_or_else(|| {
                    Error::Log(ResourceError::transient(
                        "another process took this one for dead, and rolled the transaction back",
                    ))
                });
                Err(Error::RolledBack {
                    id: self.ledger.id,
                    cause: cause.into(),
                })
            }
        };
        self.send(answer);
    }

    fn answer_unknown(&mut self, cause: ResourceError) {
        if self.reply.is_some() {
            note_outcome!(self.ledger.span, "unknown");
        }
        self.send(Err(Error::Unknown {
            id: self.ledger.id,
            cause,
        }));
    }

    fn send(&mut self, answer: Result<(), Error>) {
        if let Some(reply) = self.reply.take() {
            // The caller may have gone, and then nobody needs the answer.
            let _ = reply.send(answer);
        }
    }
}

/// For what is retried until a server is back.
fn outage_backoff() -> Backoff {
    Backoff::new(Duration::from_millis(20), Duration::from_secs(1))
}
