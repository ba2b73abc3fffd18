//! The handle that applications hold, and the state behind it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::RwLock;
use sqlx::postgres::PgConnectOptions;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::builder::check_name;
use crate::lease::Lease;
use crate::log::{Log, Writer};
use crate::participant::Participant;
use crate::postgres::Schema;
use crate::protocol::{self, Facts};
use crate::recovery::{self, Recovery};
use crate::resource::Resource;
use crate::{
    Backoff, BoxError, Builder, Error, ErrorKind, Lane, LogId, Options, Outcome, Transaction,
    TransactionId,
};

const DEFAULT_MAX_ATTEMPTS: u32 = 10;
/// How long shutdown may take, past its deadline, to tell the log.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs global transactions, and recovers those that any process on the same log left in doubt.
///
/// It is cheap to clone. Its background work stops at [`shutdown`](Self::shutdown), or when the
/// last clone and the last transaction are gone.
#[derive(Clone)]
pub struct Coordinator {
    shared: Arc<Shared>,
    /// A companion's handle has none.
    stops_when_unused: Option<Arc<DropGuard>>,
}

pub(crate) struct Shared {
    pub(crate) log: Arc<Log>,
    pub(crate) writer: Writer,
    pub(crate) lease: Lease,
    pub(crate) recovery: Recovery,
    pub(crate) timeout: Duration,
    /// Only ever grows, so an index names a resource for good.
    resources: RwLock<Arc<[Arc<Resource>]>>,
    /// Closed when shutdown begins.
    pub(crate) transactions: TaskTracker,
    pub(crate) stop: CancellationToken,
    pub(crate) runtime: Handle,
}

impl Shared {
    pub(crate) fn resources(&self) -> Arc<[Arc<Resource>]> {
        self.resources.read().clone()
    }

    /// Runs background work that may be cut off at any await when the coordinator stops.
    pub(crate) fn spawn_service(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime
            .spawn(self.stop.clone().run_until_cancelled_owned(work));
    }
}

impl Coordinator {
    /// Starts configuring a coordinator for the service of this name, with its log in the
    /// Postgres database at `log_url`. Replicas of a service share its name.
    pub fn builder(service: &str, log_url: &str) -> Builder {
        Builder::new(service, log_url)
    }

    pub(crate) fn new(log: Arc<Log>, lease: Lease, timeout: Duration) -> Self {
        let stop = CancellationToken::new();
        Self {
            stops_when_unused: Some(Arc::new(stop.clone().drop_guard())),
            shared: Arc::new(Shared {
                writer: Writer::new(&log),
                log,
                lease,
                recovery: Recovery::default(),
                timeout,
                resources: RwLock::default(),
                transactions: TaskTracker::new(),
                stop,
                runtime: Handle::current(),
            }),
        }
    }

    pub(crate) async fn start_services(&self) -> Result<(), Error> {
        self.shared.lease.renew().await.map_err(Error::Log)?;
        let (for_lease, for_writer) = (self.shared.clone(), self.shared.clone());
        self.shared
            .spawn_service(async move { for_lease.lease.keep_renewing().await });
        self.shared
            .spawn_service(async move { for_writer.writer.run(&for_writer.log).await });
        self.shared
            .spawn_service(recovery::keep_sweeping(self.shared.clone()));
        self.shared
            .spawn_service(recovery::keep_forgetting(self.shared.clone()));
        for resource in self.shared.resources().iter() {
            self.attach_companion(resource.participant.clone());
        }
        Ok(())
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub(crate) fn refuses_transactions(&self) -> bool {
        match self.stops_when_unused {
            Some(_) => self.shared.transactions.is_closed(),
            None => self.shared.stop.is_cancelled(),
        }
    }

    /// Adds a participant to a running coordinator. Registering the same one again does nothing.
    pub fn register_participant(&self, participant: Arc<dyn Participant>) -> Result<(), Error> {
        if self.add(participant.clone())? {
            self.attach_companion(participant);
        }
        Ok(())
    }

    fn attach_companion(&self, participant: Arc<dyn Participant>) {
        if let Some(companion) = participant.companion() {
            self.shared.spawn_service(companion.attach(Self {
                shared: self.shared.clone(),
                stops_when_unused: None,
            }));
        }
    }

    /// Returns whether the participant is new.
    pub(crate) fn add(&self, participant: Arc<dyn Participant>) -> Result<bool, Error> {
        check_name("resource", participant.name())?;
        let mut resources = self.shared.resources.write();
        match resources
            .iter()
            .find(|resource| resource.name() == participant.name())
        {
            Some(known) if Arc::ptr_eq(&known.participant, &participant) => Ok(false),
            Some(known) => Err(Error::Config(format!(
                "two resources are named {}",
                known.name()
            ))),
            None => {
                participant.note_log(self.log_id());
                let resource = Arc::new(Resource::new(participant));
                *resources = resources
                    .iter()
                    .cloned()
                    .chain([resource.clone()])
                    .collect();
                let (log, interval) = (
                    self.log_id(),
                    recovery::sweep_interval(self.shared.lease.duration),
                );
                self.shared
                    .spawn_service(async move { resource.keep_scanning(log, interval).await });
                Ok(true)
            }
        }
    }

    /// Runs `work` in a transaction, and commits if it returns `Ok`.
    ///
    /// After a [transient](ErrorKind::Transient) rollback, such as a deadlock, the work runs
    /// again in a new transaction: up to ten times in all, and only while the first attempt's
    /// timeout has not passed. It never runs again after an unknown outcome.
    pub async fn run<T>(
        &self,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, BoxError> + Clone,
    ) -> Result<T, Error> {
        self.run_with(&Options::default(), work).await
    }

    /// [`Coordinator::run`], with options.
    pub async fn run_with<T>(
        &self,
        options: &Options,
        work: impl AsyncFnOnce(&Transaction) -> Result<T, BoxError> + Clone,
    ) -> Result<T, Error> {
        let (began_at, timeout) = (
            Instant::now(),
            options.timeout.unwrap_or(self.shared.timeout),
        );
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(500));
        let mut attempts_left = options.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS);
        loop {
            let transaction = self.begin_with(options)?;
            let error = match work.clone()(&transaction)
                .instrument(transaction.span().clone())
                .await
            {
                Ok(value) => match transaction.commit().await {
                    Ok(()) => return Ok(value),
                    Err(error) => error,
                },
                Err(cause) => transaction.rollback_because(cause).await,
            };
            attempts_left = attempts_left.saturating_sub(1);
            if error.kind() != ErrorKind::Transient
                || attempts_left == 0
                || began_at.elapsed() >= timeout
            {
                return Err(error);
            }
            crate::telemetry::note_retry();
            backoff.wait().await;
        }
    }

    /// Begins a transaction, to be committed or rolled back by hand.
    pub fn begin(&self) -> Result<Transaction, Error> {
        self.begin_with(&Options::default())
    }

    /// [`Coordinator::begin`], with options.
    pub fn begin_with(&self, options: &Options) -> Result<Transaction, Error> {
        Transaction::begin(self, options, None)
    }

    /// Makes a lane, in which one worker runs transactions back to back.
    pub fn lane(&self, options: Options) -> Lane {
        Lane::new(self.clone(), options)
    }

    /// Looks up what became of a transaction of any process on this log.
    pub async fn outcome(&self, id: TransactionId) -> Result<Outcome, Error> {
        let shared = &self.shared;
        let is_in_progress = shared.lease.is_open(id)
            || recovery::sightings(shared, Duration::ZERO).contains_key(&id);
        let standing = shared.log.read(&[id]).await.map_err(Error::Log)?.pop();
        let mut facts = standing.map_or(
            Facts {
                row: None,
                owner: None,
            },
            |standing| standing.facts(),
        );
        if facts.row.is_some() {
            let durable = shared.log.settle(id, None, &[]).await.map_err(Error::Log)?;
            facts.row = durable.map(|record| record.row);
        }
        if let Some(owner) = facts
            .owner
            .as_mut()
            .filter(|_| id.incarnation == shared.log.incarnation)
        {
            // This process knows better than its last renewal does.
            owner.has_acknowledged = !is_in_progress;
        }
        Ok(protocol::look_up(facts, is_in_progress))
    }

    /// Refuses new transactions, gives those under way until `deadline` to finish, then stops.
    ///
    /// Returns the transactions that were cut off. Those that had not prepared roll back, and
    /// any other process on this log recovers the rest at once.
    pub async fn shutdown(&self, deadline: Duration) -> Vec<TransactionId> {
        let shared = &self.shared;
        shared.transactions.close();
        let finish = async {
            shared.transactions.wait().await;
            let resources = shared.resources();
            let drains = resources.iter().map(|resource| async {
                if let Some(companion) = resource.participant.clone().companion() {
                    companion.drain(self).await;
                }
            });
            join_all(drains).await;
        };
        let _ = tokio::time::timeout(deadline, finish).await;
        let cut_off = shared.lease.open_transactions();
        shared.stop.cancel();
        let farewell = async {
            shared.transactions.wait().await;
            if let Err(error) = shared.lease.give_up().await {
                tracing::warn!(%error, "cannot give up the lease; it will lapse instead");
            }
            shared.writer.close().await;
            shared.log.connections.close_idle().await;
        };
        let _ = tokio::time::timeout(FAREWELL_TIMEOUT, farewell).await;
        cut_off
    }

    /// The service's name.
    pub fn service(&self) -> &str {
        &self.shared.lease.service
    }

    /// Tells this start of the coordinator from every other. It is its row's id in the log's
    /// `incarnations` table.
    pub fn incarnation(&self) -> i64 {
        self.shared.log.incarnation
    }

    /// The log's id, which every xid of its transactions carries.
    pub fn log_id(&self) -> LogId {
        self.shared.log.id
    }

    /// Where the log is, for code that keeps state beside it. The options hold the password.
    pub fn log_location(&self) -> (&PgConnectOptions, &Schema) {
        (
            self.shared.log.connections.options(),
            &self.shared.log.schema,
        )
    }

    /// The first registered participant that is in the log's database and may write there.
    /// One that cannot be reached is passed over.
    pub async fn participant_in_log(&self) -> Option<Arc<dyn Participant>> {
        for resource in self.shared.resources().iter() {
            if resource.is_in_log(&self.shared.log).await {
                return Some(resource.participant.clone());
            }
        }
        None
    }
}

impl fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Coordinator")
            .field("service", &self.service())
            .finish_non_exhaustive()
    }
}
