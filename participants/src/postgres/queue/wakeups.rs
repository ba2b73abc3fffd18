//! Telling idle consumers that a queue has messages.
//!
//! NOTIFY cannot be prepared, and inside a transaction it makes commits take turns. So it is sent
//! afterwards, for many commits at once. Polling makes up for any that is lost.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use handfast_coordinator::ResourceError;
use handfast_coordinator::postgres::{literal, text_array};
use parking_lot::Mutex;
use sqlx::postgres::{PgListener, PgPoolOptions};
use tokio::sync::Notify;

use super::Queues;
use crate::Source;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The pause after a NOTIFY, in which further commits share the next one.
const NOTIFY_GAP: Duration = Duration::from_millis(3);
const RELISTEN_PAUSE: Duration = Duration::from_secs(1);
/// Stands for every queue.
const ALL: &str = "*";

#[derive(Default)]
pub(super) struct Wakeups {
    /// By source: the destination that feeds it, and the signal that its idle consumers wait on.
    signals: Mutex<HashMap<String, (String, Weak<Notify>)>>,
    unsent: Mutex<Unsent>,
    sending: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Unsent {
    names: BTreeSet<String>,
    has_sender: bool,
}

impl Wakeups {
    pub(super) fn signal(&self, source: &Source) -> Arc<Notify> {
        let mut signals = self.signals.lock();
        signals.retain(|_, (_, signal)| signal.strong_count() > 0);
        let (_, known) = signals
            .entry(source.to_string())
            .or_insert_with(|| (source.destination().to_string(), Weak::new()));
        known.upgrade().unwrap_or_else(|| {
            let signal = Arc::default();
            *known = Arc::downgrade(&signal);
            signal
        })
    }

    /// Wakes one consumer of each source. One that finds a full batch wakes the next.
    fn wake_here(&self, name: &str) {
        for (source, (destination, signal)) in self.signals.lock().iter() {
            if [ALL, source, destination].contains(&name)
                && let Some(signal) = signal.upgrade()
            {
                signal.notify_one();
            }
        }
    }
}

impl Queues {
    /// Wakes the consumers of these queues, topics and subscriptions, in every process.
    pub(super) fn wake(self: &Arc<Self>, mut names: BTreeSet<String>) {
        if names.is_empty() {
            return;
        }
        names.iter().for_each(|name| self.wakeups.wake_here(name));
        let mut unsent = self.wakeups.unsent.lock();
        unsent.names.append(&mut names);
        if !std::mem::replace(&mut unsent.has_sender, true) {
            tokio::spawn(self.clone().send_wakeups());
        }
    }

    /// For a branch that recovery has finished, whose queues are not known.
    pub(in crate::postgres) fn wake_all(self: &Arc<Self>) {
        self.wake([ALL.to_owned()].into());
    }

    async fn send_wakeups(self: Arc<Self>) {
        loop {
            self.flush_wakeups().await;
            tokio::time::sleep(NOTIFY_GAP).await;
            let mut unsent = self.wakeups.unsent.lock();
            if unsent.names.is_empty() {
                unsent.has_sender = false;
                return;
            }
        }
    }

    pub(super) async fn flush_wakeups(&self) {
        let _turn = self.wakeups.sending.lock().await;
        let names = std::mem::take(&mut self.wakeups.unsent.lock().names);
        if names.is_empty() {
            return;
        }
        let payloads = text_array(
            names
                .iter()
                .map(|name| format!("{} {name}", self.claims.claimant)),
        );
        let channel = literal(self.schema.name());
        let sql = format!("select pg_notify({channel}, unnest({payloads}))");
        if let Err(error) = self.connections.query(sql).await {
            tracing::debug!(resource = self.server.name, %error, "cannot wake consumers; they will poll");
        }
    }

    pub(super) async fn keep_listening(self: Arc<Self>) {
        let poll = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                self.wakeups.wake_here(ALL);
            }
        };
        let listen = async {
            while let Err(error) = self.listen().await {
                tracing::debug!(resource = self.server.name, %error, "cannot listen for wake-ups; polling");
                tokio::time::sleep(RELISTEN_PAUSE).await;
            }
        };
        tokio::join!(poll, listen);
    }

    /// Returns `Ok` only behind a pooler, where LISTEN would land on some other client's session.
    async fn listen(&self) -> Result<(), ResourceError> {
        if !self.server.has_own_sessions().await? {
            return Ok(());
        }
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .acquire_timeout(RELISTEN_PAUSE);
        let mut listener =
            PgListener::connect_with(&pool.connect_lazy_with(self.connections.options().clone()))
                .await?;
        listener.listen(self.schema.name()).await?;
        let this_process = self.claims.claimant.to_string();
        loop {
            let notification = listener.recv().await?;
            if let Some((sender, name)) = notification.payload().split_once(' ')
                && sender != this_process
            {
                self.wakeups.wake_here(name);
            }
        }
    }
}
