//! Keeping messages clear of a broker's own delivery limit.
//!
//! Past its limit, a broker discards a message or moves it where nobody looks, the next time that
//! it gets the message back. Order yields to that: a copy goes to the back of the queue instead.

use std::time::Duration;

use handfast_coordinator::{Error, Options};
use handfast_participants::{Redeliveries, Source};

use super::Worker;
use super::item::Item;

/// Room for this delivery, and for one more in which the renewal itself is cut short.
const MARGIN: u32 = 2;
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(10);

impl Worker {
    /// This runs when messages come into the hand, and before they are given back.
    pub(super) async fn renew_worn(&mut self) {
        let limit = self.runtime.settings.delivery_limit;
        let limit = limit.unwrap_or_else(|| self.broker.delivery_limit());
        // A copy sent to a topic would reach its other subscriptions too.
        let (Some(limit), Source::Queue(queue)) = (limit, &self.source) else {
            return;
        };
        let is_worn = |item: &Item| {
            let wear = match item.delivery.redeliveries() {
                Redeliveries::Count(count) => count.saturating_add(item.failed_commits),
                Redeliveries::Unknown => item.failed_commits,
            };
            wear > 0 && wear.saturating_add(MARGIN) >= limit
        };
        let worn: Vec<_> = self.hand.iter().filter(|item| is_worn(item)).collect();
        if worn.is_empty() {
            return;
        }
        let (trigger, count) = (self.runtime.name(), worn.len());
        match self.send_again(queue, &worn).await {
            Ok(()) => {
                tracing::warn!(
                    trigger,
                    queue,
                    count,
                    "messages neared the broker's delivery limit, and went to the back of the queue"
                );
                self.hand.retain(|item| !is_worn(item));
            }
            Err(error) => {
                tracing::warn!(trigger, queue, count, %error, "messages near the broker's delivery limit")
            }
        }
    }

    async fn send_again(&self, queue: &str, items: &[&Item]) -> Result<(), Error> {
        let options = Options::default().timeout(RENEWAL_TIMEOUT);
        let tx = self.runtime.coordinator.begin_with(&options)?;
        let session = tx.enlist(&self.broker).await?;
        for Item { delivery, .. } in items {
            session.send(queue, delivery.message().clone()).await?;
            session.acknowledge(delivery).await?;
        }
        tx.commit().await
    }
}
