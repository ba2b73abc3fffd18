//! MySQL and MariaDB as XA resources.
//!
//! A branch leaves its session as part of `XA PREPARE`, on both servers. From then on any
//! connection can finish it, so an owner that is frozen or cut off holds nothing up.

mod branch;
mod doctor;
mod server;
mod xa;

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use handfast_coordinator::admin::{Finding, Holding};
use handfast_coordinator::participant::{
    Branch, BranchContext, Content, Enlist, Finish, Participant, Prepared, Scan,
};
use handfast_coordinator::{Error, ResourceError, Xid};
use sqlx::mysql::{MySqlConnectOptions, MySqlPoolOptions};
use sqlx::{MySqlConnection, MySqlPool};
use tokio::sync::MappedMutexGuard;

use self::branch::MySqlBranch;
use self::server::Server;
use self::xa::Verb;

/// Connections are made on demand, so this only caps the transactions that run at once.
const POOL_SIZE: u32 = 64;
/// sqlx retries a refused connection for this long, so it is also how soon an outage shows.
const POOL_PATIENCE: Duration = Duration::from_secs(5);

/// A MySQL or MariaDB database. It is cheap to clone.
///
/// Register it with the coordinator, and enlist it in a transaction to get a connection.
#[derive(Clone)]
pub struct MySql(Arc<Resource>);

struct Resource {
    name: String,
    pool: MySqlPool,
    server: Arc<Server>,
}

impl MySql {
    /// Opens a `mysql://` or `mariadb://` URL, with a pool of its own.
    ///
    /// Nothing connects until it is used, so a database that is down does not stop start-up.
    pub fn open(name: &str, url: &str) -> Result<Self, Error> {
        // The URL may hold a password, and sqlx's errors may quote parts of it.
        let malformed = || {
            Error::Config(format!(
                "resource {name}: expected a URL like mysql://user:password@host:3306/database"
            ))
        };
        if !Self::accepts(url) {
            return Err(malformed());
        }
        let options: MySqlConnectOptions = url.trim().parse().map_err(|_| malformed())?;
        let pool = MySqlPoolOptions::new()
            .max_connections(POOL_SIZE)
            .acquire_timeout(POOL_PATIENCE)
            .connect_lazy_with(options);
        Ok(Self::from_pool(name, pool))
    }

    /// Whether `url` has the scheme `mysql` or `mariadb`.
    pub fn accepts(url: &str) -> bool {
        url.trim().split_once("://").is_some_and(|(scheme, _)| {
            scheme.eq_ignore_ascii_case("mysql") || scheme.eq_ignore_ascii_case("mariadb")
        })
    }

    /// Runs branches on the application's own pool. Recovery makes separate connections, with the
    /// pool's options.
    pub fn from_pool(name: &str, pool: MySqlPool) -> Self {
        Self(Arc::new(Resource {
            name: name.to_owned(),
            server: Arc::new(Server::new(pool.clone())),
            pool,
        }))
    }

    /// The resource's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The pool, for queries outside any global transaction.
    pub fn pool(&self) -> &MySqlPool {
        &self.0.pool
    }

    /// Checks that the server answers, and that it can prepare and recover branches safely.
    pub async fn check(&self) -> Result<(), Error> {
        let profile = self.0.server.profile_for_prepare().await;
        profile
            .map(drop)
            .map_err(|cause| Error::resource(self.name(), cause))
    }
}

impl fmt::Debug for MySql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MySql").field(&self.name()).finish()
    }
}

#[async_trait]
impl Participant for Resource {
    fn name(&self) -> &str {
        &self.name
    }

    async fn start(&self, context: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        let branch = MySqlBranch::start(&self.pool, self.server.clone(), context).await?;
        Ok(Box::new(branch))
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        self.server.scan().await
    }

    async fn commit(&self, xid: &Xid, _receipt: Option<&str>) -> Result<Finish, ResourceError> {
        self.server.finish(Verb::Commit, xid).await
    }

    async fn rollback(&self, xid: &Xid, _receipt: Option<&str>) -> Result<Finish, ResourceError> {
        self.server.finish(Verb::Rollback, xid).await
    }

    async fn forget(&self, _xid: &Xid) -> Result<(), ResourceError> {
        // Neither server keeps a record of a branch that has been finished.
        Ok(())
    }

    async fn inspect(&self) -> Result<Scan, ResourceError> {
        self.server.scan_without_writing().await
    }

    async fn holdings(&self, prepared: &[Prepared]) -> Result<Vec<Holding>, ResourceError> {
        Ok(vec![Content::Rows.into(); prepared.len()])
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError> {
        self.server
            .with_connection(|connection| Box::pin(doctor::diagnose(connection)))
            .await
    }
}

impl Enlist for MySql {
    type Guard<'t> = MySqlGuard<'t>;

    fn participant(&self) -> Arc<dyn Participant> {
        self.0.clone()
    }

    fn access<'t>(
        &self,
        work: &'t (dyn Any + Send + Sync),
        _context: &'t BranchContext,
    ) -> BoxFuture<'t, Result<MySqlGuard<'t>, ResourceError>> {
        let guard = match work.downcast_ref::<MySqlBranch>() {
            Some(branch) => branch.lend().map(MySqlGuard),
            None => Err(ResourceError::setup(
                "another kind of resource is registered under this name",
            )),
        };
        Box::pin(std::future::ready(guard))
    }
}

/// A [`MySql`] resource's connection inside a transaction. Pass `&mut *guard` to sqlx.
///
/// `begin()` on it makes a savepoint. Only one guard for a resource can be alive at a time.
#[derive(Debug)]
pub struct MySqlGuard<'t>(MappedMutexGuard<'t, MySqlConnection>);

impl Deref for MySqlGuard<'_> {
    type Target = MySqlConnection;

    fn deref(&self) -> &MySqlConnection {
        &self.0
    }
}

impl DerefMut for MySqlGuard<'_> {
    fn deref_mut(&mut self) -> &mut MySqlConnection {
        &mut self.0
    }
}
