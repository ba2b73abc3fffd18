//! What a busy worker carries from one transaction to the next.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{Coordinator, Error, Options, Transaction};

/// Runs one worker's transactions, one after another, in fewer round trips.
///
/// Two things differ from [`Coordinator::begin`]:
///
/// - After [`expect_more`](Lane::expect_more), a SQL branch keeps its connection and sends the
///   next `BEGIN` along with its commit.
/// - `commit` returns once the decision is durable and the rows are committed, while branches
///   that hold only messages are still committing. The lane's next transaction is not decided
///   until they have.
///
/// Call [`rest`](Lane::rest) before waiting for anything else, such as a message or a backoff.
#[derive(Debug)]
pub struct Lane {
    coordinator: Coordinator,
    options: Options,
    state: Arc<LaneState>,
}

impl Lane {
    pub(crate) fn new(coordinator: Coordinator, options: Options) -> Self {
        Self {
            coordinator,
            options,
            state: Arc::default(),
        }
    }

    /// Begins the lane's next transaction.
    pub fn begin(&self) -> Result<Transaction, Error> {
        self.state.expects_more.store(false, Ordering::Relaxed);
        Transaction::begin(&self.coordinator, &self.options, Some(self.state.clone()))
    }

    /// Says, before the open transaction commits, that the work for the next one is in hand.
    pub fn expect_more(&self) {
        self.state.expects_more.store(true, Ordering::Relaxed);
    }

    /// Returns kept connections to their pools, then waits until the lane's earlier transactions
    /// are finished on every resource. That lasts as long as an outage does; the future is safe
    /// to drop.
    pub async fn rest(&self) {
        self.state.let_go();
        self.state.earlier_finished().await;
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.state.expects_more.store(false, Ordering::Relaxed);
        self.state.let_go();
    }
}

#[derive(Debug, Default)]
pub(crate) struct LaneState {
    expects_more: AtomicBool,
    kept: Mutex<Vec<(usize, Box<dyn Any + Send>)>>,
    unfinished: AtomicUsize,
    finished: Notify,
}

impl LaneState {
    pub(crate) fn let_go(&self) {
        self.kept.lock().clear();
    }

    pub(crate) async fn earlier_finished(&self) {
        loop {
            let finished = self.finished.notified();
            if self.unfinished.load(Ordering::SeqCst) == 0 {
                return;
            }
            finished.await;
        }
    }

    /// Holds back the lane's later decisions until the turn is dropped.
    pub(crate) fn take_turn(self: &Arc<Self>) -> Turn {
        self.unfinished.fetch_add(1, Ordering::SeqCst);
        Turn(self.clone())
    }
}

pub(crate) struct Turn(Arc<LaneState>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.unfinished.fetch_sub(1, Ordering::SeqCst);
        self.0.finished.notify_waiters();
    }
}

/// Where a branch leaves its connection for the same resource's next branch in a [`Lane`].
/// What is left here may be dropped at any time.
#[derive(Clone)]
pub struct Keep {
    pub(crate) lane: Arc<LaneState>,
    pub(crate) resource: usize,
}

impl Keep {
    /// Whether another transaction follows at once.
    pub fn is_wanted(&self) -> bool {
        self.lane.expects_more.load(Ordering::Relaxed)
    }

    /// Leaves something for the next branch.
    pub fn put(&self, kept: impl Any + Send) {
        self.lane.kept.lock().push((self.resource, Box::new(kept)));
    }

    /// Takes what the previous branch left. If there is nothing, the caller is about to wait for
    /// a pool, so whatever other resources keep is let go.
    pub fn take<T: Any>(&self) -> Option<T> {
        let mut kept = self.lane.kept.lock();
        match kept
            .iter()
            .position(|(resource, _)| *resource == self.resource)
        {
            Some(index) => kept
                .swap_remove(index)
                .1
                .downcast()
                .ok()
                .map(|boxed| *boxed),
            None => {
                kept.clear();
                None
            }
        }
    }
}

impl fmt::Debug for Keep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keep").finish_non_exhaustive()
    }
}
