//! Which messages a handler takes, and how it joins them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use handfast_participants::{Message, Source};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

type Filter = dyn Fn(&Message) -> bool + Send + Sync;

/// Chooses the messages for one handler of a [`Trigger`](crate::Trigger).
///
/// A type stands for the messages that have it as their document type, or that come from the
/// queue or topic of that name. A join's name identifies its state in the database, so keep it
/// the same from one release to the next.
#[derive(Clone)]
#[must_use]
pub struct Condition {
    pub(crate) join: Join,
    /// `None` takes every type.
    pub(crate) types: Option<Vec<Arc<str>>>,
    pub(crate) timeout: Duration,
    filters: Vec<Arc<Filter>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Join {
    Any,
    All(String),
    OnlyOne(String),
}

impl Join {
    pub(crate) fn name(&self) -> Option<&str> {
        match self {
            Self::Any => None,
            Self::All(name) | Self::OnlyOne(name) => Some(name),
        }
    }
}

impl Condition {
    /// Every message, whatever its type.
    pub fn always() -> Self {
        Self {
            join: Join::Any,
            types: None,
            timeout: DEFAULT_TIMEOUT,
            filters: Vec::new(),
        }
    }

    /// Any (OR): the handler runs for each message of these types.
    pub fn any(types: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self::over(Join::Any, types)
    }

    /// All (AND): the handler runs when one message of each type has arrived with the same
    /// activation id. It takes a [`Joined`](crate::Joined).
    pub fn all(name: &str, types: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self::over(Join::All(name.to_owned()), types)
    }

    /// Only one (XOR): the handler runs for the first message of an activation id, and later ones
    /// are discarded until the timeout.
    pub fn only_one(name: &str, types: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self::over(Join::OnlyOne(name.to_owned()), types)
    }

    fn over(join: Join, types: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let types = types.into_iter().map(|name| name.as_ref().into());
        Self {
            join,
            types: Some(types.collect()),
            ..Self::always()
        }
    }

    /// How long a join lasts from its first message. The default is one day.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Takes only the messages that pass. With several filters, a message must pass them all.
    pub fn filter(mut self, filter: impl Fn(&Message) -> bool + Send + Sync + 'static) -> Self {
        self.filters.push(Arc::new(filter));
        self
    }

    /// The type as which the message meets the condition, if it does.
    pub(crate) fn take(&self, message: &Message, source: &Source) -> Option<Arc<str>> {
        let (Source::Queue(place) | Source::Subscription { topic: place, .. }) = source;
        let mut names = message.envelope.document_type.iter().chain([place]);
        let its_type = match &self.types {
            None => names.next()?.as_str().into(),
            Some(types) => {
                let known = names.find_map(|name| types.iter().find(|known| ***known == **name));
                known?.clone()
            }
        };
        (self.filters.iter().all(|filter| filter(message))).then_some(its_type)
    }
}

impl fmt::Debug for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Condition")
            .field("join", &self.join)
            .field("types", &self.types)
            .finish_non_exhaustive()
    }
}
