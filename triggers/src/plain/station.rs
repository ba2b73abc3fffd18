//! A broker's rows beside one coordinator's log.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use handfast_coordinator::participant::Enlist;
use handfast_coordinator::postgres::{Connections, READ_COMMITTED, Schema};
use handfast_coordinator::{Coordinator, Error, ResourceError};
use handfast_participants::{Broker, Lodger, PgAccess, Postgres};
use parking_lot::Mutex;
use sqlx::postgres::{PgPoolOptions, PgRow};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use super::Resource;
use crate::state::as_setup;
use crate::{RunningTrigger, register_state_resource};

const OWN_CONNECTIONS: usize = 8;

pub(super) struct Station {
    pub(super) resource: Arc<Resource>,
    pub(super) coordinator: Coordinator,
    pub(super) schema: Schema,
    /// The built-in queues in the log's schema. Only their [`Lodger`] is ever enlisted.
    pub(super) queues: Broker,
    pub(super) forwarder: Mutex<Option<RunningTrigger>>,
    pub(super) has_stored: AtomicBool,
    database: Postgres,
    state_resource: PgAccess,
    connections: Connections,
    installed: OnceCell<()>,
    lodger: OnceCell<Lodger>,
}

/// Detaches the station when the coordinator stops.
pub(super) struct Attachment(pub(super) Arc<Station>);

impl Station {
    pub(super) fn attach(resource: Arc<Resource>, coordinator: Coordinator) -> Attachment {
        let (options, schema) = coordinator.log_location();
        let pool = PgPoolOptions::new().connect_lazy_with(options.clone());
        let database = Postgres::in_schema(&resource.name, pool, schema.clone());
        let station = Arc::new(Self {
            resource,
            schema: schema.clone(),
            queues: Broker::from(&database),
            forwarder: Mutex::default(),
            has_stored: false.into(),
            database,
            // A transaction can enlist only what was registered before it began.
            state_resource: register_state_resource(&coordinator),
            connections: Connections::new(options, OWN_CONNECTIONS),
            installed: OnceCell::new(),
            lodger: OnceCell::new(),
            coordinator,
        });
        station.resource.stations.lock().push(station.clone());
        Attachment(station)
    }

    async fn install(&self) -> Result<(), ResourceError> {
        let migrate = async || {
            for component in [handfast_migrations::TRIGGERS, handfast_migrations::QUEUE] {
                self.schema.migrate(&self.connections, component).await?;
            }
            // The operator's list shows a queue from its first consumer on.
            let (outbox, options) = (self.resource.outbox.as_str().into(), Default::default());
            (self.queues.transport().consume(&outbox, &options).await).map(drop)
        };
        self.installed.get_or_try_init(migrate).await.copied()
    }

    /// The way into a transaction. Sharing the branch of a resource in the log's database saves a
    /// prepare, or the whole second phase.
    pub(super) async fn lodger(&self) -> Result<&Lodger, Error> {
        let choose = async || {
            self.install().await.map_err(Error::Log)?;
            let shared = self.coordinator.participant_in_log().await;
            let host = shared.unwrap_or_else(|| self.state_resource.participant());
            Ok(Lodger::new(&self.database, host))
        };
        self.lodger.get_or_try_init(choose).await
    }

    /// Runs statements that are safe to repeat, in a transaction of their own.
    pub(super) async fn query(&self, sql: &str) -> Result<Vec<PgRow>, ResourceError> {
        self.install().await?;
        let rows = self.connections.query(format!("{READ_COMMITTED} {sql}"));
        rows.await.map_err(as_setup)
    }

    pub(super) fn named(&self, cause: ResourceError) -> Error {
        Error::resource(&self.resource.name, cause)
    }

    pub(super) async fn close(&self) {
        tokio::join!(self.queues.close(), self.connections.close_idle());
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let station = &self.0;
        (station.resource.stations.lock()).retain(|other| !Arc::ptr_eq(other, station));
        if let (Some(forwarder), Ok(runtime)) =
            (station.forwarder.lock().take(), Handle::try_current())
        {
            runtime.spawn(async move { forwarder.shutdown(Duration::ZERO).await });
        }
    }
}
