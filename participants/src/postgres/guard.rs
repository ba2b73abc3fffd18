//! User code's hold on a branch's connection.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};

use futures_util::future::BoxFuture;
use handfast_coordinator::ResourceError;
use sqlx::PgConnection;
use tokio::sync::{MappedMutexGuard, MutexGuard};
use tokio::time::Instant;

use super::branch::PgBranch;
use super::link;

/// A sqlx connection inside a global transaction. Pass `&mut *guard` to queries.
///
/// `guard.begin()` makes a savepoint. Never end the transaction yourself, with `COMMIT`,
/// `ROLLBACK` or `begin_with`: later writes fail, and the global transaction rolls back.
pub struct PgGuard<'t> {
    connection: MappedMutexGuard<'t, PgConnection>,
    branch: &'t PgBranch,
    /// When writes must start to fail, if the connection can make them.
    fence_at: Option<Instant>,
    _exclusive: MutexGuard<'t, ()>,
}

impl<'t> PgGuard<'t> {
    pub(super) async fn open(work: &'t (dyn Any + Send + Sync)) -> Result<Self, ResourceError> {
        let branch = PgBranch::of(work)?;
        let exclusive = branch.guarded.try_lock().map_err(|_| {
            ResourceError::permanent(
                "its connection is in use: drop the first guard before enlisting it again",
            )
        })?;
        let link = branch.open_link().await?;
        branch.state.lock().has_rows = true;
        let fence_at = link
            .as_ref()
            .filter(|link| link.is_fenced())
            .map(|_| branch.context.deadline);
        let connection = MutexGuard::try_map(link, |link| link.as_mut()?.connection().ok())
            .map_err(|_| ResourceError::unavailable("the connection is closed"))?;
        Ok(Self {
            connection,
            branch,
            fence_at,
            _exclusive: exclusive,
        })
    }
}

impl PgGuard<'_> {
    /// False behind a pooler that passes sessions from client to client, where prepared statements
    /// and session settings are not safe to leave behind.
    pub fn has_own_session(&self) -> bool {
        self.fence_at.is_some()
    }

    /// Starts `work` and does not wait for it, so that other resources can prepare meanwhile. If
    /// it fails, so does the commit.
    #[doc(hidden)]
    pub async fn leave_running<F>(self, work: F)
    where
        F: FnOnce(&mut PgConnection) -> BoxFuture<'_, Result<(), ResourceError>> + Send + 'static,
    {
        drop(self.connection);
        let mut slot = self.branch.link.clone().lock_owned().await;
        let Some(link) = slot.as_mut() else { return };
        // This stands if the task is dropped.
        link.failure = Some(ResourceError::transient("a statement was cut short"));
        tokio::spawn(async move {
            if let Some(link) = slot.as_mut() {
                link.run(work).await;
            }
        });
    }
}

impl Deref for PgGuard<'_> {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.connection
    }
}

impl DerefMut for PgGuard<'_> {
    fn deref_mut(&mut self) -> &mut PgConnection {
        // The timeout also ends the backend, but that takes a moment.
        if self
            .fence_at
            .is_some_and(|deadline| Instant::now() >= deadline)
        {
            link::abandon(&mut self.connection);
        }
        &mut self.connection
    }
}

impl fmt::Debug for PgGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgGuard").finish_non_exhaustive()
    }
}
