//! The connections to one broker: finding a host, backing off, pooling and cleaning up.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use handfast_coordinator::participant::within;
use handfast_coordinator::{ErrorKind, ResourceError};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::TaskTracker;

use super::connection::Connection;
use super::failure::Failure;
use super::handshake::Ids;
use super::openwire::{TxId, Verb};
use super::recovery::Doubt;
use super::settings::{Host, Kind, Settings};
use super::socket::GOODBYE_TIMEOUT;
use super::{doctor, handshake};

/// How long one host has to let us in.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Artemis's default `transaction-timeout`, after which it rolls an unprepared branch back.
pub(super) const ARTEMIS_BRANCH_LIFE: Duration = Duration::from_secs(300);

/// Artemis frees a client id just before it closes the connection's consumers, and a message that
/// is rolled back into a closing consumer stays there until the broker restarts.
const CONSUMER_CLOSE_GRACE: Duration = Duration::from_millis(500);

/// The pause after so many failures in a row: from 25 ms up to a second, with jitter.
pub(super) fn backoff(failures: u32) -> Duration {
    let pause = Duration::from_millis((25u64 << failures.min(6)).min(1000));
    pause.mul_f64(rand::random_range(0.5..1.0))
}

type Slot = tokio::sync::Mutex<Option<Arc<Connection>>>;

/// The use of a pooled connection. When all are in use they are shared, so nobody waits for one.
pub(super) struct Lease {
    pub connection: Arc<Connection>,
    _slot: Option<Arc<Slot>>,
}

impl From<Arc<Connection>> for Lease {
    fn from(connection: Arc<Connection>) -> Self {
        Self {
            connection,
            _slot: None,
        }
    }
}

pub(super) struct Client {
    pub settings: Settings,
    pub doubt: Doubt,
    /// Whether Artemis has ever failed one of our branches because of its work.
    pub has_been_refused: AtomicBool,
    is_version_checked: AtomicBool,
    /// The latest connection's [`Connection::run`].
    run: Mutex<Option<String>>,
    /// The host to try first.
    preferred: AtomicUsize,
    failures: AtomicU32,
    next_attempt: Mutex<Option<Instant>>,
    pool: Mutex<Vec<Arc<Slot>>>,
    /// Recovery's own connection, which no full queue can block.
    spare: Mutex<Option<Connection>>,
    /// The connections that are in use under another's id, by that id.
    heirs: Mutex<HashMap<String, Weak<Slot>>>,
    /// Branches that a lost connection may have left open on Artemis, by its client id.
    leftovers: Mutex<Vec<(String, TxId)>>,
    closing: TaskTracker,
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let closing = TaskTracker::new();
        // Only a closed tracker ends a wait when it is empty. It still takes new members.
        closing.close();
        Self {
            doubt: Doubt::default(),
            has_been_refused: AtomicBool::new(false),
            is_version_checked: AtomicBool::new(settings.kind == Kind::Classic),
            run: Mutex::new(None),
            preferred: AtomicUsize::new(0),
            failures: AtomicU32::new(0),
            next_attempt: Mutex::new(None),
            pool: Mutex::new((0..settings.connections).map(|_| Arc::default()).collect()),
            spare: Mutex::new(None),
            heirs: Mutex::default(),
            leftovers: Mutex::default(),
            closing,
            settings,
        }
    }

    pub async fn connect(&self, client_id: Option<&str>) -> Result<Connection, Failure> {
        let (client, connection) = (client_id, None);
        self.connect_as(Ids { client, connection }).await
    }

    /// Tries each host once, after a pause if the last attempt failed.
    async fn connect_as(&self, ids: Ids<'_>) -> Result<Connection, Failure> {
        let next_attempt = *self.next_attempt.lock();
        if let Some(next_attempt) = next_attempt {
            sleep_until(next_attempt).await;
        }
        let (hosts, first) = (&self.settings.hosts, self.preferred.load(Relaxed));
        let (mut kind, mut problems) = (ErrorKind::Setup, Vec::new());
        for index in (first..hosts.len()).chain(0..first) {
            // Moving on beforehand lets a caller whose deadline a silent host uses up reach the
            // next one on its next call.
            self.preferred.store((index + 1) % hosts.len(), Relaxed);
            let failure = match self.connect_to(&hosts[index], ids).await {
                Err(failure) if !failure.is_client_id_taken() => ResourceError::from(failure),
                answered => {
                    self.preferred.store(index, Relaxed);
                    self.failures.store(0, Relaxed);
                    *self.next_attempt.lock() = None;
                    return answered;
                }
            };
            if failure.kind() != ErrorKind::Setup {
                kind = ErrorKind::Unavailable;
            }
            problems.push(format!("{}: {failure}", hosts[index]));
        }
        let pause = backoff(self.failures.fetch_add(1, Relaxed));
        *self.next_attempt.lock() = Some(Instant::now() + pause);
        Err(ResourceError::new(kind, problems.join("; ")).into())
    }

    async fn connect_to(&self, host: &Host, ids: Ids<'_>) -> Result<Connection, Failure> {
        let attempt = async {
            let connection = handshake::connect(host, &self.settings, ids, &self.closing).await?;
            if !self.is_version_checked.load(Relaxed) {
                handshake::check_artemis_version(&connection).await?;
                self.is_version_checked.store(true, Relaxed);
            }
            let earlier_run = std::mem::replace(&mut *self.run.lock(), connection.run.clone());
            if earlier_run.is_some() && earlier_run != connection.run {
                doctor::warn_of_restart(&connection.server);
            }
            self.roll_back_leftovers(&connection).await?;
            Ok(connection)
        };
        within(CONNECT_TIMEOUT.min(self.settings.timeout), async {
            Ok(attempt.await)
        })
        .await?
    }

    /// The pooled connection that is least in use.
    pub async fn borrow(&self) -> Result<Lease, ResourceError> {
        let slot = self
            .pool
            .lock()
            .iter()
            .min_by_key(|slot| Arc::strong_count(slot))
            .cloned();
        self.lease(slot.unwrap_or_default(), Ids::default()).await
    }

    /// The one connection to Classic that has this id. The broker admits it only once any other
    /// with the id has finished its running command and has been closed. Callers here share it, or
    /// they would throw each other out.
    pub async fn take_over(&self, id: &str) -> Result<Lease, ResourceError> {
        let slot = {
            let mut heirs = self.heirs.lock();
            heirs.retain(|_, slot| slot.strong_count() > 0);
            let slot = heirs.get(id).and_then(Weak::upgrade).unwrap_or_default();
            heirs.insert(id.to_owned(), Arc::downgrade(&slot));
            slot
        };
        let (client, connection) = (None, Some(id));
        self.lease(slot, Ids { client, connection }).await
    }

    async fn lease(&self, slot: Arc<Slot>, ids: Ids<'_>) -> Result<Lease, ResourceError> {
        let mut held = slot.lock().await;
        let connection = match held.take().filter(|connection| connection.is_open()) {
            Some(connection) => connection,
            None => Arc::new(self.connect_as(ids).await?),
        };
        *held = Some(connection.clone());
        drop(held);
        Ok(Lease {
            connection,
            _slot: Some(slot),
        })
    }

    /// Takes recovery's connection. If its user is dropped before [`Self::keep_spare`], perhaps
    /// because the broker went silent, the next one gets a new connection.
    pub async fn take_spare(&self) -> Result<Connection, Failure> {
        let spare = self.spare.lock().take().filter(Connection::is_open);
        match spare {
            Some(connection) => Ok(connection),
            None => self.connect(None).await,
        }
    }

    pub fn keep_spare(&self, connection: Connection) {
        *self.spare.lock() = Some(connection);
    }

    /// Rolls back, in the background, a branch whose connection was lost. Artemis does not list it
    /// if it is unprepared, and would hide its acknowledged messages until it timed out.
    ///
    /// A send that arrived after the rollback would be delivered. So this goes through a
    /// connection with the lost one's client id, which the broker admits only once that has ended.
    pub fn clean_up_after(self: &Arc<Self>, client_id: &str, tx: TxId) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return;
        };
        let leftover = (client_id.to_owned(), tx);
        self.leftovers.lock().push(leftover.clone());
        let client = Arc::downgrade(self);
        runtime.spawn(async move {
            let gives_up_at = Instant::now() + ARTEMIS_BRANCH_LIFE;
            for failures in 0.. {
                sleep(backoff(failures)).await;
                let Some(client) = client.upgrade() else {
                    return;
                };
                if Instant::now() > gives_up_at {
                    client.leftovers.lock().retain(|other| *other != leftover);
                }
                if !client.leftovers.lock().contains(&leftover) {
                    return;
                }
                drop(client.connect(Some(&leftover.0)).await);
            }
        });
    }

    /// Waits until [`Self::clean_up_after`] has nothing more to do for `tx`.
    pub async fn await_clean_up(&self, tx: &TxId) {
        while self.leftovers.lock().iter().any(|(_, other)| other == tx) {
            sleep(backoff(1)).await;
        }
    }

    async fn roll_back_leftovers(&self, connection: &Connection) -> Result<(), Failure> {
        let mut leftovers = self.leftovers.lock().clone();
        leftovers.retain(|(client_id, _)| *client_id == connection.client_id);
        if !leftovers.is_empty() {
            sleep(CONSUMER_CLOSE_GRACE).await;
        }
        for leftover in leftovers {
            let answer = connection.write(|wire| wire.verb(Verb::Rollback, &leftover.1))?;
            if let Err(lost @ Failure::Lost(_)) = connection.wait(answer).await {
                return Err(lost);
            }
            self.leftovers.lock().retain(|other| *other != leftover);
        }
        Ok(())
    }

    /// Waits, briefly, until the broker has let go of the connections that were dropped.
    pub async fn await_closing(&self) {
        let _ = timeout(GOODBYE_TIMEOUT, self.closing.wait()).await;
    }

    pub async fn close(&self) {
        self.pool.lock().fill_with(Arc::default);
        self.spare.lock().take();
        self.await_closing().await;
    }
}
