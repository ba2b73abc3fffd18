//! The broker as an XA resource: starting branches, and finishing them from outside.

use std::any::Any;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use handfast_coordinator::admin::{Finding, Holding};
use handfast_coordinator::participant::{
    Branch, BranchContext, Content, Finish, Participant, Prepared, PreparedId, Scan,
};
use handfast_coordinator::{LogId, ResourceError, Xid};
use parking_lot::Mutex;
use tokio::sync::RwLock;

use super::branch::BrokerBranch;
use super::client::Client;
use super::connection::Connection;
use super::doctor;
use super::failure::Failure;
use super::openwire::{Reply, TxId, Verb, WireXid};
use super::settings::Kind;
use super::verdict::finish;

pub(super) struct Manager {
    name: String,
    client: Arc<Client>,
    /// The branches in the latest scan. Listing them again for each would take quadratic time.
    listed: Mutex<HashSet<WireXid>>,
    /// Look-ups take turns on recovery's connection, or each would open one of its own.
    look_ups: tokio::sync::Mutex<()>,
}

impl Manager {
    pub fn new(name: &str, client: Arc<Client>) -> Self {
        let name = name.to_owned();
        let listed = Mutex::default();
        Self {
            name,
            client,
            listed,
            look_ups: Default::default(),
        }
    }

    /// Only a branch that has prepared may be finished. One that has not may still be receiving its
    /// sends, which Artemis would deliver once a rollback had erased the xid.
    async fn is_prepared(&self, xid: &WireXid) -> Result<bool, Failure> {
        if self.listed.lock().remove(xid) {
            return Ok(true);
        }
        let _turn = self.look_ups.lock().await;
        let connection = self.client.take_spare().await?;
        let listed = list(&connection).await?;
        self.client.keep_spare(connection);
        Ok(listed.contains(xid))
    }

    async fn finish_on(
        &self,
        connection: &Connection,
        verb: Verb,
        xid: &WireXid,
    ) -> Result<Finish, Failure> {
        let kind = self.client.settings.kind;
        match finish(connection, kind, verb, &TxId::Xa(xid.clone())).await {
            Ok(()) => Ok(Finish::Done),
            Err(failure) if failure.is_unknown_xid() => {
                explain_unknown(connection, kind, xid).await
            }
            Err(failure) => Err(failure),
        }
    }

    /// `holder` is the connection id under which alone the verb may run.
    async fn finish_listed(
        &self,
        verb: Verb,
        xid: &Xid,
        holder: Option<&str>,
    ) -> Result<Finish, ResourceError> {
        let xid = to_wire(xid);
        if !self.is_prepared(&xid).await? {
            return Ok(Finish::UnknownXid);
        }
        if let Some(id) = holder {
            let heir = self.client.take_over(id).await?;
            return Ok(self.finish_on(&heir.connection, verb, &xid).await?);
        }
        let connection = self.client.take_spare().await?;
        let answer = self.finish_on(&connection, verb, &xid).await?;
        self.client.keep_spare(connection);
        Ok(answer)
    }
}

#[async_trait]
impl Participant for Manager {
    fn name(&self) -> &str {
        &self.name
    }

    fn note_log(&self, log: LogId) {
        self.client.doubt.logs.lock().insert(log);
    }

    async fn start(&self, context: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        let (xid, keep) = (to_wire(&context.xid), context.keep.clone());
        Ok(Box::new(BrokerBranch::new(self.client.clone(), xid, keep)))
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        let connection = self.client.take_spare().await?;
        let listed = list(&connection).await?;
        let scan = Scan {
            server: connection.server.clone(),
            prepared: listed.iter().map(from_wire).collect(),
        };
        *self.listed.lock() = listed.into_iter().collect();
        self.client.keep_spare(connection);
        Ok(scan)
    }

    /// On Classic the receipt is the id of the connection that prepared the branch. A commit that an
    /// operator decided has none, and then recoverers agree on an id of the branch's own.
    async fn commit(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError> {
        let holder = (self.client.settings.kind == Kind::Classic)
            .then(|| receipt.map_or_else(|| format!("ID:handfast-{xid}"), str::to_owned));
        self.finish_listed(Verb::Commit, xid, holder.as_deref())
            .await
    }

    async fn rollback(&self, xid: &Xid, _receipt: Option<&str>) -> Result<Finish, ResourceError> {
        let _rolling_back = self.client.doubt.rollbacks.read().await;
        self.client.await_clean_up(&TxId::Xa(to_wire(xid))).await;
        self.finish_listed(Verb::Rollback, xid, None).await
    }

    async fn forget(&self, xid: &Xid) -> Result<(), ResourceError> {
        // Classic keeps no heuristic records, and takes a forget for a rollback.
        if self.client.settings.kind == Kind::Classic {
            return Ok(());
        }
        let connection = self.client.take_spare().await?;
        let answer = connection.write(|wire| wire.verb(Verb::Forget, &TxId::Xa(to_wire(xid))))?;
        match connection.wait(answer).await {
            Err(failure) if !failure.mentions(&["ActiveMQXAException"]) => {
                return Err(failure.into());
            }
            // Artemis refuses when it has no record, and leaves a prepared branch as it is.
            _ => self.client.keep_spare(connection),
        }
        Ok(())
    }

    async fn holdings(&self, prepared: &[Prepared]) -> Result<Vec<Holding>, ResourceError> {
        Ok(vec![Content::Messages.into(); prepared.len()])
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError> {
        Ok(doctor::findings(self.client.settings.kind))
    }

    async fn rehearse(&self, work: &(dyn Any + Send + Sync)) -> Result<(), ResourceError> {
        doctor::rehearse(work).await
    }
}

/// Artemis goes on listing a branch that an operator finished, but denies knowing it.
pub(super) async fn explain_unknown(
    connection: &Connection,
    kind: Kind,
    xid: &WireXid,
) -> Result<Finish, Failure> {
    match kind == Kind::Artemis && list(connection).await?.contains(xid) {
        true => Ok(Finish::Heuristic),
        false => Ok(Finish::UnknownXid),
    }
}

/// Tells whether a branch may be hiding a message, which no browse shows and which a rollback
/// would bring back. The brokers do not say which queues a branch touches.
#[derive(Default)]
pub(super) struct Doubt {
    /// The logs of the coordinators that have registered this broker.
    logs: Mutex<HashSet<LogId>>,
    /// A branch leaves the list before its messages are back. Our own rollbacks share this lock.
    rollbacks: RwLock<()>,
    /// For another process's rollback, there is only time to go by.
    last_seen: Mutex<Option<Instant>>,
}

impl Doubt {
    /// Enough for most branches of live processes to finish.
    const MOMENT: Duration = Duration::from_millis(50);
    const AFTERMATH: Duration = Duration::from_secs(1);

    /// Whether a branch of one of our logs stays prepared, or did so just now.
    pub async fn lingers(&self, connection: &Connection) -> Result<bool, Failure> {
        let mut ours = list(connection).await?;
        ours.retain(|xid| {
            let origin =
                Xid::new(xid.format, &xid.global, &xid.branch).and_then(|xid| xid.origin());
            origin.is_some_and(|(log, _)| self.logs.lock().contains(&log))
        });
        if !ours.is_empty() {
            tokio::time::sleep(Self::MOMENT).await;
            if list(connection).await?.iter().any(|xid| ours.contains(xid)) {
                *self.last_seen.lock() = Some(Instant::now());
            }
        }
        let is_recent = self
            .last_seen
            .lock()
            .is_some_and(|seen| seen.elapsed() < Self::AFTERMATH);
        Ok(is_recent || self.rollbacks.try_write().is_err())
    }
}

pub(super) async fn list(connection: &Connection) -> Result<Vec<WireXid>, Failure> {
    let answer = connection.ask(|out, reply| out.transaction(reply, Verb::Recover, None))?;
    match connection.wait(answer).await? {
        Reply::Xids(xids) => Ok(xids),
        _ => Err(connection
            .abort("the broker did not list its prepared branches")
            .into()),
    }
}

fn to_wire(xid: &Xid) -> WireXid {
    WireXid {
        format: xid.format_id(),
        global: Bytes::copy_from_slice(xid.global_id()),
        branch: Bytes::copy_from_slice(xid.qualifier()),
    }
}

fn from_wire(xid: &WireXid) -> Prepared {
    // The brokers take xids that are longer than XA allows.
    let id = Xid::new(xid.format, &xid.global, &xid.branch).map_or_else(
        || {
            let (global, branch) = (xid.global.escape_ascii(), xid.branch.escape_ascii());
            PreparedId::Plain(format!("{}:{global}:{branch}", xid.format))
        },
        PreparedId::Xid,
    );
    Prepared { id, age: None }
}
