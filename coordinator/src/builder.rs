//! Configuring and starting a coordinator.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::admin::Admin;
use crate::lease::Lease;
use crate::log::Log;
use crate::options::{check_duration, check_timeout};
use crate::participant::{Enlist, Participant};
use crate::postgres::{Schema, parse_url};
use crate::{Coordinator, Error};

const MIN_LEASE: Duration = Duration::from_millis(100);
const MAX_NAME_BYTES: usize = 64;

/// Configures a [`Coordinator`]. Mistakes are reported by [`start`](Self::start).
#[must_use]
pub struct Builder {
    service: String,
    log_url: String,
    schema: Result<Schema, Error>,
    participants: Vec<Arc<dyn Participant>>,
    timeout: Duration,
    lease: Duration,
    retention: Duration,
}

impl Builder {
    pub(crate) fn new(service: &str, log_url: &str) -> Self {
        Self {
            service: service.to_owned(),
            log_url: log_url.to_owned(),
            schema: Ok(Schema::default()),
            participants: Vec::new(),
            timeout: Duration::from_secs(60),
            lease: Duration::from_secs(3),
            retention: Duration::from_secs(60),
        }
    }

    /// Adds a database or a broker. Transactions can enlist it, and recovery watches it.
    pub fn register(self, resource: &impl Enlist) -> Self {
        self.register_participant(resource.participant())
    }

    /// Adds a bare participant. A handle of the same name enlists it, so this is also how to put
    /// a wrapper around a resource.
    pub fn register_participant(mut self, participant: Arc<dyn Participant>) -> Self {
        self.participants.push(participant);
        self
    }

    /// The schema that holds the log. The default is `handfast`.
    pub fn schema(mut self, name: &str) -> Self {
        self.schema = Schema::new(name);
        self
    }

    /// How long a transaction may run, unless its [`Options`](crate::Options) say otherwise. The
    /// default is 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long this process may be silent before others recover its transactions. The default
    /// is 3 s. Too short a lease costs needless rollbacks, never atomicity.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// How long the log keeps the row of a finished commit at least. The default is 60 s. Rows
    /// of transactions whose outcome was reported as unknown are kept regardless.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = retention;
        self
    }

    /// The operator's view of this log and these resources, instead of a coordinator. Nothing
    /// connects yet.
    pub fn admin(self) -> Result<Admin, Error> {
        for participant in &self.participants {
            check_name("resource", participant.name())?;
        }
        let options = parse_url("the decision log", &self.log_url)?;
        Ok(Admin::new(options, self.schema?, self.participants))
    }

    /// Creates or upgrades the log's tables, takes a lease and starts recovery. The log must be
    /// reachable; the resources need not be.
    pub async fn start(self) -> Result<Coordinator, Error> {
        check_name("service", &self.service)?;
        let timeout = check_timeout(self.timeout)?;
        let duration = check_duration("lease", self.lease, MIN_LEASE)?;
        let retention = check_duration("retention time", self.retention, Duration::ZERO)?;
        let options = parse_url("the decision log", &self.log_url)?;
        let log = Arc::new(
            Log::open(&options, self.schema?)
                .await
                .map_err(Error::Log)?,
        );
        let lease = Lease::new(log.clone(), self.service.into(), duration, retention);
        let coordinator = Coordinator::new(log, lease, timeout);
        for participant in self.participants {
            coordinator.add(participant)?;
        }
        coordinator.start_services().await?;
        Ok(coordinator)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The URL holds the password.
        f.debug_struct("Builder")
            .field("service", &self.service)
            .finish_non_exhaustive()
    }
}

/// Names end up in xids and in the names of queues.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    let is_plain = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    // Arguments get swapped, and a URL may hold a password.
    let shown = if name.contains("://") {
        "a URL".to_owned()
    } else {
        format!("{name:?}")
    };
    Err(Error::Config(format!(
        "{shown} cannot name a {what}: use 1 to {MAX_NAME_BYTES} ASCII letters, digits and . _ -"
    )))
}
