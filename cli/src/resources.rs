//! From the configuration to open resources and a running coordinator.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::admin::Admin;
use handfast_coordinator::participant::{Enlist, Participant};
use handfast_coordinator::postgres::{Schema, parse_url};
use handfast_coordinator::{Builder, Coordinator, Error};
use handfast_participants::{Broker, MySql, Postgres};

use crate::config::Config;
use crate::exit::Failure;

const DEFAULT_SERVICE: &str = "handfast";
/// Connections are made on demand, so a command uses as many as it has workers.
const POOL_SIZE: u32 = 1024;
/// How long the last commits get to finish when a command ends. Recovery takes over after that.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(5);

/// A resource that takes SQL.
#[derive(Clone, Debug)]
pub enum Database {
    Postgres(Postgres),
    MySql(MySql),
}

struct Resource {
    participant: Arc<dyn Participant>,
    broker: Option<Broker>,
    database: Option<Database>,
}

impl Resource {
    fn open(name: &str, url: &str, schema: Option<&str>) -> Result<Self, Error> {
        if MySql::accepts(url) {
            let database = MySql::open(name, url)?;
            return Ok(Self {
                participant: database.participant(),
                broker: None,
                database: Some(Database::MySql(database)),
            });
        }
        let (broker, database) = if url.to_ascii_lowercase().starts_with("postgres") {
            let mut postgres = Postgres::open_with_pool_size(name, url, POOL_SIZE)?;
            if let Some(schema) = schema {
                postgres = postgres.with_schema(schema)?;
            }
            (Broker::from(&postgres), Some(Database::Postgres(postgres)))
        } else {
            let hint =
                |error| Error::Config(format!("{error}; a database's may start with mysql://"));
            (Broker::open(name, url).map_err(hint)?, None)
        };
        Ok(Self {
            participant: broker.participant(),
            broker: Some(broker),
            database,
        })
    }
}

/// Every resource of the configuration. None connects until it is used.
pub struct Resources {
    config: Config,
    by_name: BTreeMap<String, Resource>,
}

impl Resources {
    pub fn load(path: &Path) -> Result<Self, Failure> {
        let config = Config::load(path)?;
        parse_url("the decision log", &config.log.value)
            .map_err(|error| config.log.mistake(error))?;
        if let Some(schema) = &config.schema {
            Schema::new(&schema.value).map_err(|error| schema.mistake(error))?;
        }
        let schema = config.schema.as_ref().map(|schema| schema.value.as_str());
        let mut by_name = BTreeMap::new();
        for setting in &config.resources {
            let resource = Resource::open(&setting.key, &setting.value, schema);
            by_name.insert(
                setting.key.clone(),
                resource.map_err(|error| setting.mistake(error))?,
            );
        }
        Ok(Self { config, by_name })
    }

    pub fn broker(&self, name: &str) -> Result<&Broker, Failure> {
        let broker = self.named(name)?.broker.as_ref();
        broker.ok_or_else(|| Failure::usage(format!("resource {name} has no queues")))
    }

    pub fn brokers(&self) -> impl Iterator<Item = &Broker> {
        self.by_name.values().flat_map(|resource| &resource.broker)
    }

    pub fn database(&self, name: &str) -> Result<&Database, Failure> {
        let database = self.named(name)?.database.as_ref();
        database.ok_or_else(|| Failure::usage(format!("resource {name} is not a SQL database")))
    }

    /// Runs `work` with a coordinator that recovers for every resource, then shuts down in good
    /// order, so that nobody has to wait out this process's lease.
    pub async fn coordinate<T>(
        &self,
        work: impl AsyncFnOnce(&Coordinator) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.coordinate_through(|participant| participant, work)
            .await
    }

    /// [`Resources::coordinate`], with a wrapper around each participant.
    pub async fn coordinate_through<T>(
        &self,
        wrap: impl Fn(Arc<dyn Participant>) -> Arc<dyn Participant>,
        work: impl AsyncFnOnce(&Coordinator) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let coordinator = self.builder(wrap).start().await?;
        let outcome = work(&coordinator).await;
        coordinator.shutdown(SHUTDOWN_DEADLINE).await;
        for broker in self.brokers() {
            broker.close().await;
        }
        outcome
    }

    /// A coordinator's settings, with every resource registered through `wrap`.
    pub fn builder(&self, wrap: impl Fn(Arc<dyn Participant>) -> Arc<dyn Participant>) -> Builder {
        let service = self.config.service.as_ref();
        let service = service.map_or(DEFAULT_SERVICE, |setting| &setting.value);
        let mut builder = Coordinator::builder(service, &self.config.log.value);
        if let Some(schema) = &self.config.schema {
            builder = builder.schema(&schema.value);
        }
        for resource in self.by_name.values() {
            builder = builder.register_participant(wrap(resource.participant.clone()));
        }
        builder
    }

    /// The operator's view. It takes in the resource through which triggers keep their state.
    pub fn admin(&self) -> Result<Admin, Failure> {
        let log = parse_url("the decision log", &self.config.log.value)?;
        let builder = self.builder(|participant| participant);
        Ok(builder
            .register(&handfast_triggers::state_resource(&log))
            .admin()?)
    }

    pub fn postgres(&self) -> impl Iterator<Item = &Postgres> {
        self.by_name
            .values()
            .filter_map(|resource| match &resource.database {
                Some(Database::Postgres(postgres)) => Some(postgres),
                _ => None,
            })
    }

    fn named(&self, name: &str) -> Result<&Resource, Failure> {
        self.by_name.get(name).ok_or_else(|| {
            let known: Vec<_> = self.by_name.keys().map(String::as_str).collect();
            Failure::usage(format!(
                "no resource is named {name:?}; [resources] has: {}",
                if known.is_empty() {
                    "nothing".into()
                } else {
                    known.join(", ")
                }
            ))
        })
    }
}
