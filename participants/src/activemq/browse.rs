//! Looking at a queue's messages without taking them.

use std::sync::Arc;

use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::within;
use tokio::sync::mpsc;

use super::connection::{Connection, Listener};
use super::openwire::{Address, ConsumerInfo, Dispatch};

type Event = Result<Option<Box<Dispatch>>, ResourceError>;

impl Listener for mpsc::UnboundedSender<Event> {
    fn deliver(&self, dispatch: Option<Box<Dispatch>>) {
        let _ = self.send(Ok(dispatch));
    }

    fn lose(&self, cause: &ResourceError) {
        let _ = self.send(Err(cause.clone()));
    }
}

struct Browser<'c>(&'c Connection, i64);

impl Drop for Browser<'_> {
    fn drop(&mut self) {
        self.0.stop_listening(self.1, -1);
    }
}

/// The first `limit` messages of `queue` that match `selector`.
pub(super) async fn browse(
    connection: &Connection,
    queue: &str,
    selector: Option<&str>,
    limit: usize,
) -> Result<Vec<Dispatch>, ResourceError> {
    let (sender, mut events) = mpsc::unbounded_channel::<Event>();
    let listener: Arc<dyn Listener> = Arc::new(sender);
    let (browser, address) = (
        Browser(connection, connection.consumer_id()),
        Address::queue(queue),
    );
    let info = ConsumerInfo {
        browser: true,
        selector,
        // The mark of the end needs room too.
        ..ConsumerInfo::new(browser.1, &address, limit.saturating_add(1))
    };
    let opened = connection.write(|wire| wire.listen(&info, Arc::downgrade(&listener)))?;
    connection.wait(opened).await?;
    let mut found = Vec::new();
    while found.len() < limit {
        match within(connection.timeout, async {
            events.recv().await.unwrap_or(Ok(None))
        })
        .await?
        {
            Some(dispatch) => found.push(*dispatch),
            None => break,
        }
    }
    Ok(found)
}
