//! Exactly once on a broker that cannot prepare.
//!
//! Such a broker has no branch. Its share of a transaction is rows in the log's database:
//!
//! 1. A received message's key enters the history in the transaction, and the broker is
//!    acknowledged only once that is known to have committed ([`inbox`]). A crash in between
//!    brings the message again, and its key is found.
//! 2. A send is stored in a built-in queue, which a trigger forwards, removing each message only
//!    after the broker has confirmed it ([`outbox`]). A crash in between publishes it again under
//!    the same key, which the broker or the first rule recognises.

mod backlog;
mod inbox;
mod outbox;
mod station;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use handfast_coordinator::admin::Finding;
use handfast_coordinator::participant::{
    Branch, BranchContext, Companion, Finish, Participant, Scan, within,
};
use handfast_coordinator::{Coordinator, Error, ResourceError, Transaction, Xid};
use handfast_participants::plain::{Plain, Wrap};
use handfast_participants::transport::{IndirectSession, Receiver, Session, Transport};
use handfast_participants::{ConsumerOptions, Delivery, Destination, Message, Source};
use parking_lot::Mutex;

pub use backlog::Outbox;
pub(crate) use inbox::{check_certain, enter};

use self::inbox::Inbox;
use self::station::Station;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The doctor warns of a history that is shorter than an outage may be.
const SAFE_HISTORY: Duration = Duration::from_secs(24 * 3600);

inventory::submit!(Wrap(wrap));

fn wrap(name: &str, client: Arc<dyn Plain>, history: Duration) -> Arc<dyn Transport> {
    let resource = Arc::new(Resource {
        name: name.to_owned(),
        outbox: Outbox::queue_for(name),
        client,
        history,
        stations: Mutex::default(),
    });
    Arc::new(Wrapper {
        resource,
        station: None,
    })
}

struct Resource {
    name: String,
    /// The built-in queue that holds the sends.
    outbox: String,
    client: Arc<dyn Plain>,
    history: Duration,
    /// One for each running coordinator with which this is registered.
    stations: Mutex<Vec<Arc<Station>>>,
}

impl Resource {
    /// That of `coordinator`, or else any.
    fn station(&self, coordinator: Option<&Coordinator>) -> Result<Arc<Station>, ResourceError> {
        let is_wanted = |station: &&Arc<Station>| {
            coordinator.is_none_or(|it| it.incarnation() == station.coordinator.incarnation())
        };
        let found = self.stations.lock().iter().find(is_wanted).cloned();
        found.ok_or_else(|| {
            ResourceError::setup(
                "this broker keeps its history and its outbox beside the log, so this handle must \
                 be registered with a running coordinator",
            )
        })
    }

    /// Whether a queue is the outbox or its dead letters, which are not on the broker.
    fn is_stored(&self, queue: &str) -> bool {
        matches!(
            queue.strip_prefix(&self.outbox),
            Some("" | crate::dead_letter::SUFFIX)
        )
    }
}

#[async_trait]
impl Participant for Resource {
    fn name(&self) -> &str {
        &self.name
    }

    async fn start(&self, _: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        Err(ResourceError::setup(
            "this broker cannot prepare, so it has no branches",
        ))
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        self.client.ping().await?;
        Ok(Scan {
            server: "a broker that cannot prepare".into(),
            prepared: Vec::new(),
        })
    }

    async fn commit(&self, _: &Xid, _: Option<&str>) -> Result<Finish, ResourceError> {
        Ok(Finish::UnknownXid)
    }

    async fn rollback(&self, _: &Xid, _: Option<&str>) -> Result<Finish, ResourceError> {
        Ok(Finish::UnknownXid)
    }

    async fn forget(&self, _: &Xid) -> Result<(), ResourceError> {
        Ok(())
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError> {
        let history = format!(
            "a message that took effect is remembered for {} s",
            self.history.as_secs()
        );
        let mut findings = vec![if self.history < SAFE_HISTORY {
            Finding::warning(
                format!(
                    "{history}; if it comes again after a longer outage, it takes effect twice"
                ),
                format!(
                    "in the resource's URL, set history_seconds={} or more",
                    SAFE_HISTORY.as_secs()
                ),
            )
        } else {
            Finding::ok(history)
        }];
        findings.extend(self.client.diagnose().await?);
        Ok(findings)
    }

    fn companion(self: Arc<Self>) -> Option<Arc<dyn Companion>> {
        Some(self)
    }
}

#[async_trait]
impl Companion for Resource {
    fn attach(self: Arc<Self>, coordinator: Coordinator) -> BoxFuture<'static, ()> {
        let attachment = Station::attach(self, coordinator);
        Box::pin(async move { attachment.0.keep_forwarding().await })
    }

    async fn rehearse(&self, tx: &Transaction) -> Result<(), Error> {
        let station = self.station(Some(tx.coordinator()));
        let station = station.map_err(|cause| Error::resource(&self.name, cause))?;
        (tx.enlist(station.lodger().await?).await?).at_end("select".into());
        Ok(())
    }

    async fn drain(&self, coordinator: &Coordinator) {
        if let Ok(station) = self.station(Some(coordinator)) {
            station.stop_forwarding().await;
        }
    }
}

#[derive(Clone)]
struct Wrapper {
    resource: Arc<Resource>,
    /// Set in a forwarder's handle, which must consume where it acknowledges.
    station: Option<Arc<Station>>,
}

impl Wrapper {
    fn station(&self) -> Result<Arc<Station>, ResourceError> {
        (self.station.clone()).map_or_else(|| self.resource.station(None), Ok)
    }

    fn station_of(&self, tx: &Transaction) -> Result<Arc<Station>, Error> {
        let station = self.resource.station(Some(tx.coordinator()));
        station.map_err(|cause| Error::resource(&self.resource.name, cause))
    }
}

#[async_trait]
impl Transport for Wrapper {
    fn participant(&self) -> Arc<dyn Participant> {
        self.resource.clone()
    }

    fn session<'t>(&self, _: &'t (dyn Any + Send + Sync)) -> Option<&'t dyn Session> {
        None
    }

    fn indirect(&self) -> Option<&dyn IndirectSession> {
        Some(self)
    }

    async fn flush(&self) -> Result<(), ResourceError> {
        self.station()?.flush().await
    }

    async fn consume(
        &self,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Box<dyn Receiver>, ResourceError> {
        if self.resource.is_stored(&source.to_string()) {
            return self
                .station()?
                .queues
                .transport()
                .consume(source, options)
                .await;
        }
        if options.selector.is_some() {
            return Err(ResourceError::setup("this broker has no selectors"));
        }
        let receiver = within(CALL_TIMEOUT, self.resource.client.consume(source, options)).await?;
        Ok(Box::new(Inbox::new(
            self.clone(),
            source,
            options,
            receiver,
        )))
    }

    async fn unsubscribe(&self, topic: &str, name: &str) -> Result<(), ResourceError> {
        within(CALL_TIMEOUT, self.resource.client.unsubscribe(topic, name)).await
    }

    async fn browse(&self, queue: &str, limit: usize) -> Result<Vec<Message>, ResourceError> {
        if self.resource.is_stored(queue) {
            return self
                .station()?
                .queues
                .transport()
                .browse(queue, limit)
                .await;
        }
        self.resource.client.browse(queue, limit).await
    }

    async fn has_consumer(&self, queue: &str) -> Result<Option<bool>, ResourceError> {
        within(CALL_TIMEOUT, self.resource.client.has_consumer(queue)).await
    }

    async fn close(&self) {
        self.resource.client.close().await;
    }
}

#[async_trait]
impl IndirectSession for Wrapper {
    async fn send(&self, tx: &Transaction, to: Destination, message: Message) -> Result<(), Error> {
        self.station_of(tx)?.store(tx, to, message).await
    }

    async fn acknowledge(&self, tx: &Transaction, delivery: &Delivery) -> Result<(), Error> {
        // An error that is ignored, or a dropped future, must not let the rest commit.
        let mut doomed = Doomed(Some(tx));
        self.station_of(tx)?.acknowledge(tx, delivery).await?;
        doomed.0 = None;
        Ok(())
    }
}

struct Doomed<'t>(Option<&'t Transaction>);

impl Drop for Doomed<'_> {
    fn drop(&mut self) {
        self.0.inspect(|tx| tx.set_rollback_only());
    }
}
