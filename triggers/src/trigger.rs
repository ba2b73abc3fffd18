//! Configuring a trigger.

use std::fmt;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use handfast_coordinator::{Backoff, Coordinator, Error, Isolation};
use handfast_participants::{Broker, Message, Source};

use crate::handler::Bound;
use crate::settings::{History, KeyOf, MAX_DURATION, Monitor, Settings};
use crate::{
    Condition, ErrorDocument, ErrorDocuments, Failure, FaultType, Handler, Input, Resolution,
    RunningTrigger,
};

/// When a message leaves its broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Acknowledge {
    /// In the handler's transaction, so that the message takes effect exactly once.
    #[default]
    Xa,
    /// After the handler's transaction has committed. The worker waits for the broker to confirm,
    /// so a failure runs at most one message per worker twice. It cannot be batched.
    Auto,
}

/// Runs a handler for each message, in a global transaction that also consumes the message.
/// Mistakes in the settings are reported by [`start`](Self::start).
#[must_use]
pub struct Trigger<S = ()> {
    settings: Settings,
    state: S,
}

impl Trigger {
    /// Starts configuring a trigger. With the service's name, `name` identifies its history and
    /// its joins, so replicas share it: 1 to 200 letters, digits and `. _ - /`.
    pub fn new(name: &str) -> Self {
        Self {
            settings: Settings::new(name),
            state: (),
        }
    }
}

impl<S: Clone + Send + Sync + 'static> Trigger<S> {
    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// Gives each call of the handlers that are added after this a clone of `state`.
    pub fn state<T>(self, state: T) -> Trigger<T> {
        let settings = self.settings;
        Trigger { settings, state }
    }

    /// Takes messages from a queue or a durable subscription. Call it again for more sources;
    /// each has workers of its own.
    pub fn from(self, broker: &Broker, source: impl Into<Source>) -> Self {
        self.set(|it| it.sources.push((broker.clone(), source.into())))
    }

    /// Takes a client's error documents, for a handler of `Received<ErrorDocument>`. A
    /// publisher's client id is its service's name, unless its messages name another.
    pub fn from_errors(self, broker: &Broker, client: &str) -> Self {
        match ErrorDocument::queue_for(client) {
            Ok(queue) => self.from(broker, queue),
            Err(error) => self.set(|it| it.mistake = Some(error.to_string())),
        }
    }

    /// When messages are acknowledged. The default is [`Acknowledge::Xa`].
    pub fn acknowledge(self, mode: Acknowledge) -> Self {
        self.set(|it| it.acknowledge = mode)
    }

    /// Handles each source's messages in order, in one replica at a time. This is the default.
    pub fn serial(self) -> Self {
        self.set(|it| it.concurrency = None)
    }

    /// Runs this many workers on each source, in every replica. Order is kept within a group.
    pub fn concurrency(self, workers: usize) -> Self {
        self.set(|it| it.concurrency = Some(workers))
    }

    /// Lets up to this many messages that are already waiting share a transaction. The default
    /// is 1.
    pub fn batch(self, messages: usize) -> Self {
        self.set(|it| it.batch = messages)
    }

    /// How many messages the broker may push ahead to each worker. The default is three batches, or
    /// without batches the transport's own. Use 1 to spread slow messages evenly.
    pub fn prefetch(self, messages: usize) -> Self {
        self.set(|it| it.prefetch = Some(messages))
    }

    /// Takes only the messages that a JMS selector chooses. The others stay with the broker.
    pub fn selector(self, selector: &str) -> Self {
        self.set(|it| it.selector = Some(selector.to_owned()))
    }

    /// How long a transaction may run, instead of the coordinator's timeout. A handler that runs
    /// past it is cancelled, which is a transient fault.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(|it| it.options = it.options.clone().timeout(timeout))
    }

    /// The isolation level of the handler's SQL.
    pub fn isolation(self, isolation: Isolation) -> Self {
        self.set(|it| it.options = it.options.clone().isolation(isolation))
    }

    /// How often a handler runs for one delivery at most. The default is 10.
    pub fn max_attempts(self, attempts: u32) -> Self {
        self.set(|it| it.max_attempts = attempts)
    }

    /// The pause before the first retry, and the ceiling up to which it doubles. Each pause is cut
    /// by up to half at random. The defaults are 50 ms and 5 s.
    pub fn backoff(self, first: Duration, ceiling: Duration) -> Self {
        self.set(|it| it.backoff = Backoff::new(first, ceiling.min(MAX_DURATION)))
    }

    /// When retries run out, puts the message back and suspends the trigger instead of
    /// dead-lettering. `monitor` is then asked at every `interval`, and `true` resumes it.
    pub fn suspend_when_exhausted<F>(
        self,
        interval: Duration,
        monitor: impl FnOnce() -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let is_back = Box::new(move || monitor.clone()().boxed());
        self.set(|it| it.monitor = Some(Monitor { interval, is_back }))
    }

    /// How many processes may die while a message runs alone, before it is dead-lettered. The
    /// default is 3; `None` never gives up on it.
    pub fn max_crashes(self, crashes: Option<u32>) -> Self {
        self.set(|it| it.max_crashes = crashes)
    }

    /// After how many deliveries the broker takes a message out of its queue, or `None` for never.
    /// The default is 10 on Artemis and never elsewhere. A message that comes near the limit is
    /// sent to the back of its queue, where its count starts afresh.
    pub fn delivery_limit(self, deliveries: Option<u32>) -> Self {
        self.set(|it| it.delivery_limit = Some(deliveries))
    }

    /// Whether publishers are told of dead letters. The default is [`ErrorDocuments::On`].
    pub fn error_documents(self, setting: ErrorDocuments) -> Self {
        self.set(|it| it.error_documents = setting)
    }

    /// Drops a message if one with the same id, from the same source, took effect within `window`.
    pub fn deduplicate(self, window: Duration) -> Self {
        let key_of = None;
        self.set(|it| it.history = Some(History { window, key_of }))
    }

    /// [`Trigger::deduplicate`] by a key of your own, across all the trigger's sources. A message
    /// without a key is always handled.
    pub fn deduplicate_by(
        self,
        window: Duration,
        key: impl Fn(&Message) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        let key_of = Some(Box::new(key) as Box<KeyOf>);
        self.set(|it| it.history = Some(History { window, key_of }))
    }

    /// Drops a message that meets no condition, instead of dead-lettering it.
    pub fn drop_unmatched(self) -> Self {
        self.set(|it| it.drops_unmatched = true)
    }

    /// A trigger that is not enabled takes no messages until it is
    /// [resumed](RunningTrigger::resume).
    pub fn enabled(self, is_enabled: bool) -> Self {
        self.set(|it| it.is_enabled = is_enabled)
    }

    /// Stops the trigger once its sources are drained.
    pub fn until_empty(self) -> Self {
        self.set(|it| it.stops_when_empty = true)
    }

    /// Adds a catch handler, which runs in a fresh transaction after a fatal fault of this type,
    /// or after a transient one whose retries have run out. The first that matches is used.
    pub fn catch<Shape: 'static>(
        self,
        fault_type: impl Into<FaultType>,
        handler: impl Handler<S, Failure, Resolution, Shape>,
    ) -> Self {
        let bound = Box::new(Bound::new(handler, self.state.clone()));
        self.set(|it| it.catches.push((fault_type.into(), bound)))
    }

    /// Sets the catch handler for the faults that no other takes.
    pub fn catch_all<Shape: 'static>(
        self,
        handler: impl Handler<S, Failure, Resolution, Shape>,
    ) -> Self {
        let bound = Box::new(Bound::new(handler, self.state.clone()));
        self.set(|it| it.catch_all = Some(bound))
    }

    /// Adds a handler for the messages that meet a condition. Conditions are tried in order, and
    /// only the first that matches is used.
    pub fn when<M: Input, Shape: 'static>(
        self,
        condition: Condition,
        handler: impl Handler<S, M, (), Shape>,
    ) -> Self {
        let bound = Box::new(Bound::new(handler, self.state.clone()));
        self.set(|it| it.routes.push((condition, bound)))
    }

    /// Starts the trigger. `handler` takes every message that meets no condition.
    ///
    /// The log must be reachable. A broker that is down only suspends the trigger.
    pub fn start<M: Input, Shape: 'static>(
        self,
        coordinator: &Coordinator,
        handler: impl Handler<S, M, (), Shape>,
    ) -> BoxFuture<'static, Result<RunningTrigger, Error>> {
        self.when(Condition::always(), handler)
            .start_conditions(coordinator)
    }

    /// Starts a trigger whose handlers were all added by [`when`](Self::when).
    pub fn start_conditions(
        self,
        coordinator: &Coordinator,
    ) -> BoxFuture<'static, Result<RunningTrigger, Error>> {
        let (settings, coordinator) = (self.settings, coordinator.clone());
        Box::pin(async move {
            settings.check().map_err(|mistake| {
                Error::Config(format!("trigger {:?}: {mistake}", settings.name))
            })?;
            RunningTrigger::start(settings, coordinator).await
        })
    }
}

impl<S> fmt::Debug for Trigger<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trigger")
            .field("name", &self.settings.name)
            .field("sources", &self.settings.sources)
            .finish_non_exhaustive()
    }
}
