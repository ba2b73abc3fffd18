//! One broker and one Postgres, and the contenders that have been warmed up on them.

use std::any::Any;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use handfast_chaos::servers::{ActiveMq, Nats, Postgres as Server, RabbitMq};

use super::matches::Entrant::{self, Handfast, Narayana, Peer, TwoPhase};
use super::matches::{Case, Venue};
use crate::contender::Contender;
use crate::job::Setup;
use crate::peers::pgmq;
use crate::stage::{Stage, flush_time};
use crate::{Result, link};

/// A warm-up ends once the CPU time falls by less than this factor from one run to the next.
const SETTLED: f64 = 1.1;

pub struct Arena {
    venue: Venue,
    stage: Stage,
    near: Setup,
    far: Setup,
    /// Another database, for the logs that are not beside the rows.
    log: String,
    warm_up: usize,
    contenders: HashMap<Entrant, Contender>,
    warm: HashSet<Entrant>,
    _servers: (Box<dyn Any>, Server),
}

impl Arena {
    pub async fn start(venue: Venue, warm_up: usize) -> Result<Self> {
        let server = Server::builder()
            .set("max_connections", 1000)
            .start()
            .await?;
        let (database, log) = (
            server.fresh_database().await?,
            server.fresh_database().await?,
        );
        let (url, port, broker): (_, _, Box<dyn Any>) = match venue {
            Venue::ActiveMq(product) => {
                // As `artemis create` does, fit the journal's flush timer to the disk.
                let timer = format!("-DjournalBufferTimeout={}", flush_time()?.as_nanos());
                let flags = ["-Xmx2g", "-XX:+UseParallelGC", &timer];
                let broker = ActiveMq::builder(product).jvm_flags(&flags).start().await?;
                (broker.url(), broker.port(), Box::new(broker))
            }
            Venue::BuiltIn => (database.clone(), server.port(), Box::new(())),
            Venue::RabbitMq => {
                let broker = RabbitMq::start().await?;
                (broker.url(), broker.port(), Box::new(broker))
            }
            Venue::Nats => {
                let broker = Nats::start().await?;
                (broker.url(), broker.port(), Box::new(broker))
            }
        };
        let own_log = Server::shared().await?.fresh_database().await?;
        let stage = Stage::new(&own_log, &database, &url).await?;
        if venue == Venue::BuiltIn {
            pgmq::install(stage.pool()?).await?;
        }
        let near = Setup {
            broker: url,
            database,
            workers: 32,
            batch: 1,
        };
        let far = Setup {
            broker: link::far(&near.broker, port)?,
            database: link::far(&near.database, server.port())?,
            ..near.clone()
        };
        Ok(Self {
            venue,
            stage,
            near,
            far,
            log,
            warm_up,
            contenders: HashMap::new(),
            warm: HashSet::new(),
            _servers: (broker, server),
        })
    }

    pub fn setup(&self, case: &Case, entrant: Entrant) -> Setup {
        let route = if case.is_far { &self.far } else { &self.near };
        Setup {
            workers: case.workers,
            batch: entrant.batch(),
            ..route.clone()
        }
    }

    /// Narayana serves every batch size from one JVM.
    pub async fn contender(&mut self, entrant: Entrant) -> Result<(&Stage, &mut Contender)> {
        let key = match entrant {
            Narayana(options, _) => Narayana(options, 1),
            _ => entrant,
        };
        let is_broker_cold = self.contenders.is_empty() && matches!(self.venue, Venue::ActiveMq(_));
        let contender = match self.contenders.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(match key {
                Handfast(style, _) | Peer(style, _) => Contender::in_rust(style, "")?,
                TwoPhase => Contender::in_rust("handler", &self.log)?,
                Narayana(options, _) => Contender::narayana(options, &self.log)?,
            }),
        };
        // Our first turn warms the parts of a broker's JVM that only we use.
        if (matches!(key, Narayana(..)) || is_broker_cold) && self.warm.insert(entrant) {
            let setup = Setup {
                batch: entrant.batch(),
                ..self.near.clone()
            };
            // A JVM's compiler counts as its CPU, so that falls until the compiler is done.
            let mut cpu = Duration::MAX;
            loop {
                let run = self.stage.run(contender, &setup, self.warm_up).await?;
                let each = run.effort.cpu / u32::try_from(run.messages)?;
                eprintln!("warming {} up: {each:.0?} of CPU a message", entrant.name());
                if each.mul_f64(SETTLED) >= std::mem::replace(&mut cpu, each) {
                    break;
                }
            }
        }
        Ok((&self.stage, contender))
    }
}
