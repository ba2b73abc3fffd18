//! A trigger's settings: their defaults and their limits.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::BoxFuture;
use handfast_coordinator::{Backoff, Options};
use handfast_participants::{Broker, MAX_BATCH, Message, Source};

use crate::condition::Join;
use crate::handler::{Catch, Handle};
use crate::{Acknowledge, Condition, DeadLetter, ErrorDocuments, Fault, FaultType};

/// The most workers that a trigger runs on each source.
pub const MAX_CONCURRENCY: usize = 1024;
/// The longest history window, join timeout, backoff or monitor interval: ten years.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(3653 * 24 * 3600);

pub(crate) type KeyOf = dyn Fn(&Message) -> Option<String> + Send + Sync;

pub(crate) struct Settings {
    pub(crate) name: String,
    pub(crate) sources: Vec<(Broker, Source)>,
    pub(crate) routes: Vec<(Condition, Box<dyn Handle>)>,
    pub(crate) catches: Vec<(FaultType, Box<dyn Catch>)>,
    pub(crate) catch_all: Option<Box<dyn Catch>>,
    pub(crate) acknowledge: Acknowledge,
    /// `None` is serial.
    pub(crate) concurrency: Option<usize>,
    pub(crate) batch: usize,
    pub(crate) prefetch: Option<usize>,
    pub(crate) selector: Option<String>,
    pub(crate) options: Options,
    pub(crate) max_attempts: u32,
    pub(crate) backoff: Backoff,
    pub(crate) monitor: Option<Monitor>,
    pub(crate) max_crashes: Option<u32>,
    /// `None` leaves it to each broker.
    pub(crate) delivery_limit: Option<Option<u32>>,
    pub(crate) error_documents: ErrorDocuments,
    pub(crate) history: Option<History>,
    pub(crate) drops_unmatched: bool,
    pub(crate) is_enabled: bool,
    pub(crate) stops_when_empty: bool,
    pub(crate) mistake: Option<String>,
}

pub(crate) struct Monitor {
    pub(crate) interval: Duration,
    pub(crate) is_back: Box<dyn Fn() -> BoxFuture<'static, bool> + Send + Sync>,
}

pub(crate) struct History {
    pub(crate) window: Duration,
    /// `None` keys by the message's id.
    pub(crate) key_of: Option<Box<KeyOf>>,
}

impl Settings {
    pub(crate) fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            sources: Vec::new(),
            routes: Vec::new(),
            catches: Vec::new(),
            catch_all: None,
            acknowledge: Acknowledge::default(),
            concurrency: None,
            batch: 1,
            prefetch: None,
            selector: None,
            options: Options::default(),
            max_attempts: 10,
            backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(5)),
            monitor: None,
            max_crashes: Some(3),
            delivery_limit: None,
            error_documents: ErrorDocuments::default(),
            history: None,
            drops_unmatched: false,
            is_enabled: true,
            stops_when_empty: false,
            mistake: None,
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let require = |holds: bool, rule: &str| holds.then_some(()).ok_or_else(|| rule.to_owned());
        let within = |what: &str, value: usize, most: usize| {
            let rule = format!("the {what} must be between 1 and {most}, not {value}");
            require((1..=most).contains(&value), &rule)
        };
        let lasts = |what: &str, duration: Duration| {
            let rule = format!("the {what} must be between 1 ms and ten years, not {duration:?}");
            let range = Duration::from_millis(1)..=MAX_DURATION;
            require(range.contains(&duration), &rule)
        };
        self.mistake.clone().map_or(Ok(()), Err)?;
        require(
            Source::from(&self.name).validate().is_ok(),
            "a name has 1 to 200 letters, digits and . _ - /",
        )?;
        require(!self.sources.is_empty(), "it has no source: call `from`")?;
        require(!self.routes.is_empty(), "it has no handler: call `when`")?;
        for (_, source) in &self.sources {
            source.validate().map_err(|error| error.to_string())?;
            (Source::from(DeadLetter::queue_for(source)).validate())
                .map_err(|error| format!("{source} can have no dead-letter queue: {error}"))?;
        }
        within("concurrency", self.workers(), MAX_CONCURRENCY)?;
        within("batch size", self.batch, MAX_BATCH)?;
        require(self.max_attempts > 0, "it needs at least one attempt")?;
        require(self.max_crashes != Some(0), "max_crashes cannot be 0")?;
        require(
            self.acknowledge == Acknowledge::Xa || self.batch == 1,
            "auto-acknowledge cannot be batched",
        )?;
        if let Some(history) = &self.history {
            lasts("history's window", history.window)?;
        }
        if let Some(monitor) = &self.monitor {
            lasts("monitor's interval", monitor.interval)?;
        }
        let mut names = HashSet::new();
        for (condition, handler) in &self.routes {
            lasts("join's timeout", condition.timeout)?;
            let types = condition.types.as_ref();
            let types = types.map(|types| types.iter().collect::<HashSet<_>>().len());
            require(types != Some(0), "a condition names no type")?;
            if let Some(name) = condition.join.name() {
                require(names.insert(name), &format!("two joins are named {name:?}"))?;
            }
            if let Join::All(name) = &condition.join {
                let rule = format!("the join {name:?} needs two types or more");
                require(types > Some(1), &rule)?;
                let rule = format!("the handler of the join {name:?} must take a `Joined`");
                require(handler.sees_joins(), &rule)?;
            }
        }
        Ok(())
    }

    /// How many workers each source has.
    pub(crate) fn workers(&self) -> usize {
        self.concurrency.unwrap_or(1)
    }

    pub(crate) fn is_serial(&self) -> bool {
        self.concurrency.is_none()
    }

    /// Whether its transactions write to the log's database.
    pub(crate) fn keeps_state(&self) -> bool {
        let mut conditions = self.routes.iter().map(|(condition, _)| condition);
        self.history.is_some() || conditions.any(|condition| condition.join != Join::Any)
    }

    pub(crate) fn catch_for(&self, fault: &Fault) -> Option<&dyn Catch> {
        let typed = self.catches.iter().find(|(test, _)| test.matches(fault));
        let catch = typed.map(|(_, catch)| catch).or(self.catch_all.as_ref());
        catch.filter(|_| fault.is_catchable).map(Box::as_ref)
    }
}
