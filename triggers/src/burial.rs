//! Giving up on messages: their dead letters, and the error document.

use std::time::Duration;

use handfast_coordinator::{Error, Transaction};
use handfast_participants::{Broker, Message};

use crate::dead_letter::{clipped, with_fault};
use crate::error_document::Addressed;
use crate::received::Part;
use crate::runtime::Runtime;
use crate::{DeadLetter, Fault};

const SUBSCRIBER_PATIENCE: Duration = Duration::from_secs(2);

/// How much goes with a dead letter. When a broker refuses a burial, it is tried with less, since
/// a publisher chooses both the size of its headers and where its error document goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    Full,
    NoErrorDocument,
    MessageOnly,
}

impl Detail {
    pub(crate) fn less(self) -> Option<Self> {
        match self {
            Self::Full => Some(Self::NoErrorDocument),
            Self::NoErrorDocument => Some(Self::MessageOnly),
            Self::MessageOnly => None,
        }
    }
}

pub(crate) struct Burial<'a> {
    /// In order of arrival.
    pub(crate) parts: &'a [Part],
    pub(crate) fault: &'a Fault,
    pub(crate) attempts: u32,
    pub(crate) detail: Detail,
}

impl Burial<'_> {
    pub(crate) async fn perform(&self, runtime: &Runtime, tx: &Transaction) -> Result<(), Error> {
        let keys = self.parts.iter();
        let keys = keys.flat_map(|part| part.history_key.as_deref()).collect();
        runtime.state.forget(tx, None, &keys).await?;
        for part in self.parts {
            self.send_dead_letter(runtime, tx, part).await?;
        }
        match self.parts.last() {
            Some(last) => self.send_error_document(runtime, tx, last).await,
            None => Ok(()),
        }
    }

    async fn send_dead_letter(
        &self,
        runtime: &Runtime,
        tx: &Transaction,
        part: &Part,
    ) -> Result<(), Error> {
        let mut message = Message::clone(&part.message);
        // A broker would discard it.
        message.expires_at = None;
        if self.detail != Detail::MessageOnly {
            let trigger = &runtime.state.trigger;
            message = with_fault(message, trigger, &part.source, self.fault, self.attempts);
        }
        let (queue, id) = (DeadLetter::queue_for(&part.source), id_of(part));
        let session = tx.enlist(broker_of(runtime, part)?).await?;
        session.send(&queue, message).await?;
        let (trigger, fault) = (runtime.name().to_owned(), clipped(self.fault.to_string()));
        tx.after_commit(async move {
            tracing::warn!(trigger, id, queue, fault, "a message was dead-lettered");
        });
        Ok(())
    }

    async fn send_error_document(
        &self,
        runtime: &Runtime,
        tx: &Transaction,
        failed: &Part,
    ) -> Result<(), Error> {
        let (setting, service) = (
            runtime.settings.error_documents,
            runtime.coordinator.service(),
        );
        let (trigger, id) = (runtime.name().to_owned(), id_of(failed));
        let reason = match setting.about(&failed.message, &failed.source, self.fault, service) {
            Ok(None) => return Ok(()),
            Ok(Some(Addressed { queue, message })) if self.detail == Detail::Full => {
                let broker = broker_of(runtime, failed)?.clone();
                tx.enlist(&broker).await?.send(&queue, message).await?;
                tx.after_commit(async move {
                    let asked =
                        tokio::time::timeout(SUBSCRIBER_PATIENCE, broker.has_consumer(&queue));
                    if let Ok(Ok(Some(false))) = asked.await {
                        tracing::warn!(
                            trigger,
                            id,
                            queue,
                            "nobody subscribes to the error document"
                        );
                    }
                });
                return Ok(());
            }
            Ok(Some(Addressed { queue, .. })) => format!("it could not be sent to {queue}"),
            Err(error) => error.to_string(),
        };
        tx.after_commit(async move {
            tracing::warn!(trigger, id, reason, "the error document has no recipient");
        });
        Ok(())
    }
}

fn id_of(part: &Part) -> String {
    clipped(part.message.id.clone().unwrap_or_default())
}

/// A stored part may come from a broker that the trigger no longer uses.
fn broker_of<'r>(runtime: &'r Runtime, part: &Part) -> Result<&'r Broker, Error> {
    let brokers = || runtime.settings.sources.iter().map(|(broker, _)| broker);
    let own = brokers().find(|broker| broker.name() == &*part.resource);
    (own.or(brokers().next())).ok_or_else(|| Error::Config("the trigger has no source".into()))
}
