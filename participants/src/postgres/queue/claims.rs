//! The messages that this process holds, and the lease under which it holds them.
//!
//! Each renewal lists what is still held, and the server returns the rest to its queue. So one
//! mechanism covers a dropped delivery, a cancelled claim, a lost reply and a late request.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use handfast_coordinator::ResourceError;
use handfast_coordinator::postgres::{Connections, READ_COMMITTED, bigint_array, interval};
use parking_lot::Mutex;
use sqlx::Row;
use sqlx::postgres::PgConnectOptions;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Queues;
use crate::transport::Receipt;

const LEASE: Duration = Duration::from_secs(3);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(750);

pub(super) struct Claims {
    /// Also the first token, so that no two processes' tokens meet.
    pub(super) claimant: i64,
    /// Its own connection, so that claims which queue up cannot starve the lease.
    connection: Connections,
    book: Mutex<Book>,
    given_back: Notify,
}

#[derive(Default)]
struct Book {
    tokens_issued: i64,
    /// The tokens of claims whose answer is awaited.
    pending: HashSet<i64>,
    /// Rows, each with the token that claimed it.
    held: HashSet<(i64, i64)>,
    uncounted: HashSet<(i64, i64)>,
}

impl Claims {
    pub(super) fn new(options: &PgConnectOptions) -> Self {
        Self {
            claimant: rand::random_range(1..1 << 62),
            connection: Connections::new(options, 1),
            book: Mutex::default(),
            given_back: Notify::new(),
        }
    }

    pub(super) fn issue_token(&self) -> Token<'_> {
        let mut book = self.book.lock();
        let value = self.claimant + book.tokens_issued;
        book.tokens_issued += 1;
        book.pending.insert(value);
        Token {
            claims: self,
            value,
            is_answered: false,
        }
    }
}

/// Protects whatever one call to `claim` takes, until each row has its own [`Claim`].
pub(super) struct Token<'a> {
    claims: &'a Claims,
    pub(super) value: i64,
    pub(super) is_answered: bool,
}

impl Drop for Token<'_> {
    fn drop(&mut self) {
        self.claims.book.lock().pending.remove(&self.value);
        if !self.is_answered {
            self.claims.given_back.notify_one();
        }
    }
}

/// The hold on one message.
pub(super) struct Claim {
    pub(super) queues: Arc<Queues>,
    pub(super) row: i64,
    pub(super) token: i64,
    /// The row's `ctid`, which nothing changes while it is claimed.
    pub(super) position: (u32, u16),
    /// Whether other messages wait for this one: it heads a group, or its consumer is exclusive.
    pub(super) blocks_others: bool,
    pub(super) is_uncounted: AtomicBool,
    pub(super) _consuming: Arc<DropGuard>,
}

impl Claim {
    pub(super) fn hold(self) -> Self {
        self.queues
            .claims
            .book
            .lock()
            .held
            .insert((self.row, self.token));
        self
    }

    pub(super) fn note_consumed(&self) {
        self.queues
            .claims
            .book
            .lock()
            .held
            .remove(&(self.row, self.token));
    }

    pub(super) fn give_back(&self) {
        let (claims, key) = (&self.queues.claims, (self.row, self.token));
        let mut book = claims.book.lock();
        if book.held.remove(&key) {
            if self.is_uncounted.load(Ordering::Relaxed) {
                book.uncounted.insert(key);
            }
            claims.given_back.notify_one();
        }
    }
}

impl Receipt for Claim {
    fn is_held(&self) -> bool {
        self.queues
            .claims
            .book
            .lock()
            .held
            .contains(&(self.row, self.token))
    }

    fn uncount(&self) {
        self.is_uncounted.store(true, Ordering::Relaxed);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.give_back();
    }
}

impl Queues {
    pub(super) async fn keep_renewing(self: Arc<Self>, stop: CancellationToken) {
        while !stop.is_cancelled() {
            let given_back =
                tokio::time::timeout(RENEWAL_INTERVAL, self.claims.given_back.notified());
            stop.run_until_cancelled(given_back).await;
            // Consumers meet the same outage, and report it.
            if let Err(error) = self.renew().await {
                tracing::debug!(resource = self.server.name, %error, "cannot renew the lease on claimed messages");
            }
        }
    }

    pub(super) async fn renew(self: &Arc<Self>) -> Result<(), ResourceError> {
        let (claimant, schema, lease) = (self.claims.claimant, &self.schema, interval(LEASE));
        let (sql, uncounted) = {
            let book = self.claims.book.lock();
            let sql = format!(
                "{READ_COMMITTED} select {schema}.renew_claims({claimant}, {lease}, {}, {}, {}, {})",
                claimant + book.tokens_issued,
                bigint_array(book.pending.iter().copied()),
                pair_arrays(&book.held),
                pair_arrays(&book.uncounted),
            );
            (sql, book.uncounted.clone())
        };
        let refilled = self.claims.connection.query(sql).await?;
        self.claims
            .book
            .lock()
            .uncounted
            .retain(|key| !uncounted.contains(key));
        self.wake(
            refilled
                .iter()
                .map(|row| row.try_get(0))
                .collect::<Result<_, _>>()?,
        );
        Ok(())
    }

    pub(super) async fn close_claims(self: &Arc<Self>) {
        let has_claimed = self.claims.book.lock().tokens_issued > 0;
        if has_claimed && let Err(error) = self.renew().await {
            tracing::debug!(resource = self.server.name, %error, "cannot give messages back; the lease will lapse instead");
        }
        self.claims.connection.close_idle().await;
    }
}

fn pair_arrays(pairs: &HashSet<(i64, i64)>) -> String {
    let (rows, tokens): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    format!("{}, {}", bigint_array(rows), bigint_array(tokens))
}
