//! Handfast against Narayana, taking turns on the same servers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use handfast_chaos::servers::{ActiveMq, Postgres as Server, Product};

use crate::contender::Contender;
use crate::stage::{Run, Setup, Stage, flush_time};
use crate::summary::{HEADINGS, Spread, cells, print_headings, rate};
use crate::{Result, Settings, link};

const BROKERS: [(&str, Product); 2] =
    [("classic", Product::Classic), ("artemis", Product::Artemis)];
const LINKS: [&str; 2] = ["near", "far"];
const WORKERS: [usize; 4] = [1, 4, 8, 32];
const BATCH: usize = 64;

/// A contender, and how many messages it puts in a transaction.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Entrant {
    /// On the last-resource path.
    Handfast(&'static str, usize),
    /// A handler, with the log in another database.
    TwoPhase,
    Narayana(&'static str, usize),
}

use Entrant::{Handfast, Narayana, TwoPhase};

const FASTEST: &[Entrant] = &[Narayana("journal+cmr", 1), Narayana("journal+cmr+async", 1)];
const LOG_IN_POSTGRES: &[Entrant] = &[Narayana("jdbc", 1), Narayana("jdbc+async", 1)];
const BATCHED: &[Entrant] = &[Narayana("journal+cmr+async", BATCH)];

impl Entrant {
    fn batch(self) -> usize {
        match self {
            Handfast(_, batch) | Narayana(_, batch) => batch,
            TwoPhase => 1,
        }
    }

    fn name(self) -> String {
        let name = match self {
            Handfast(style, _) => style.to_owned(),
            TwoPhase => "handler, two-phase".to_owned(),
            Narayana(options, _) => format!("Narayana {options}"),
        };
        if self.batch() > 1 {
            format!("{name}, {} a batch", self.batch())
        } else {
            name
        }
    }
}

/// Each of ours, with the peers of which it has to beat the best.
fn matches(link: &str, workers: usize) -> Vec<(Entrant, &'static [Entrant])> {
    let mut matches = vec![
        (Handfast("relay", 1), FASTEST),
        (Handfast("handler", 1), FASTEST),
    ];
    if workers == 8 {
        matches.extend([
            (Handfast("relay", BATCH), BATCHED),
            (Handfast("whole-batch", BATCH), BATCHED),
        ]);
    }
    if (link, workers) == ("near", 8) {
        matches.extend([
            (Handfast("handler", 1), LOG_IN_POSTGRES),
            (TwoPhase, LOG_IN_POSTGRES),
        ]);
        matches.extend([
            (Handfast("handler", BATCH), FASTEST),
            (Handfast("relay", BATCH), FASTEST),
        ]);
    }
    matches
}

fn cases(broker: &str) -> impl Iterator<Item = (String, &'static str, usize)> {
    LINKS.into_iter().flat_map(move |link| {
        WORKERS.map(|workers| (format!("{broker}/{link}/{workers}"), link, workers))
    })
}

pub fn case_names() -> impl Iterator<Item = String> {
    BROKERS
        .into_iter()
        .flat_map(|(broker, _)| cases(broker).map(|(name, ..)| name))
}

/// Our rate over the peer's, round by round.
pub struct Ratio {
    pub case: String,
    pub ours: String,
    pub peer: String,
    pub spread: Spread,
}

/// One broker and one Postgres, and the contenders that have been warmed up on them.
struct Arena<'a> {
    settings: &'a Settings,
    stage: Stage,
    near: Setup,
    far: Setup,
    /// Another database, for the logs that are not beside the rows.
    log: String,
    contenders: HashMap<Entrant, Contender>,
    _servers: (ActiveMq, Server),
}

impl<'a> Arena<'a> {
    async fn start(settings: &'a Settings, product: Product) -> Result<Self> {
        // As `artemis create` does, fit the journal's flush timer to the disk.
        let timer = format!("-DjournalBufferTimeout={}", flush_time()?.as_nanos());
        let broker = ActiveMq::builder(product)
            .jvm_flags(&["-Xmx2g", "-XX:+UseParallelGC", &timer])
            .start()
            .await?;
        let server = Server::builder()
            .set("max_connections", 1000)
            .start()
            .await?;
        let (database, log) = (
            server.fresh_database().await?,
            server.fresh_database().await?,
        );
        let near = Setup {
            broker: broker.url(),
            database,
            workers: 8,
            batch: 1,
        };
        let far = Setup {
            broker: link::far(&near.broker, broker.port())?,
            database: link::far(&near.database, server.port())?,
            ..near.clone()
        };
        let stage = Stage::new(
            &Server::shared().await?.fresh_database().await?,
            &near.database,
            &near.broker,
        )
        .await?;
        Ok(Self {
            settings,
            stage,
            near,
            far,
            log,
            contenders: HashMap::new(),
            _servers: (broker, server),
        })
    }

    /// A peer serves every batch size from one JVM.
    async fn contender(&mut self, entrant: Entrant) -> Result<(&Stage, &mut Contender)> {
        let key = if let Narayana(options, _) = entrant {
            Narayana(options, 1)
        } else {
            entrant
        };
        let contender = match (self.contenders.entry(key), key) {
            (Entry::Occupied(known), _) => known.into_mut(),
            (Entry::Vacant(new), Handfast(style, _)) => new.insert(Contender::handfast(style, "")?),
            (Entry::Vacant(new), TwoPhase) => {
                new.insert(Contender::handfast("handler", &self.log)?)
            }
            (Entry::Vacant(new), Narayana(options, _)) => {
                eprintln!("warming {} up", key.name());
                let contender = new.insert(Contender::narayana(options, &self.log)?);
                let setup = Setup {
                    workers: 32,
                    ..self.near.clone()
                };
                self.stage
                    .run(contender, &setup, self.settings.warm_up)
                    .await?;
                contender
            }
        };
        Ok((&self.stage, contender))
    }

    async fn hold(&mut self, case: &str, link: &str, workers: usize) -> Result<Vec<Ratio>> {
        let (
            matches,
            Settings {
                seconds, rounds, ..
            },
        ) = (matches(link, workers), self.settings);
        let route = if link == "far" { &self.far } else { &self.near }.clone();
        let mut field: Vec<(Entrant, Setup, usize, Vec<Run>)> = Vec::new();
        for &entrant in matches
            .iter()
            .flat_map(|(ours, peers)| std::iter::once(ours).chain(*peers))
        {
            if field.iter().all(|(known, ..)| *known != entrant) {
                let setup = Setup {
                    workers,
                    batch: entrant.batch(),
                    ..route.clone()
                };
                let (stage, contender) = self.contender(entrant).await?;
                let messages = stage.size_run(contender, &setup, *seconds).await?;
                field.push((entrant, setup, messages, Vec::new()));
            }
        }
        for round in 1..=*rounds {
            eprintln!("{case}: round {round} of {rounds}");
            for (entrant, setup, messages, runs) in &mut field {
                let (stage, contender) = self.contender(*entrant).await?;
                runs.push(stage.run(contender, setup, *messages).await?);
            }
            // So that nobody always runs in the wake of the same rival.
            field.reverse();
        }

        field.sort_by_key(|(entrant, ..)| (matches!(entrant, Narayana(..)), entrant.name()));
        print_headings(&format!("{case} | {HEADINGS}"));
        field
            .iter()
            .for_each(|(entrant, .., runs)| println!("| {} | {} |", entrant.name(), cells(runs)));
        let runs: HashMap<_, _> = field
            .iter()
            .map(|(entrant, .., runs)| (*entrant, runs))
            .collect();
        let ratios = matches.iter().filter_map(|(ours, peers)| {
            let best = peers
                .iter()
                .max_by(|a, b| rate(runs[a]).median.total_cmp(&rate(runs[b]).median))?;
            let spread = Spread::of(
                runs[ours]
                    .iter()
                    .zip(runs[best])
                    .map(|(ours, peer)| ours.rate / peer.rate),
            );
            Some(Ratio {
                case: case.to_owned(),
                ours: ours.name(),
                peer: best.name(),
                spread,
            })
        });
        Ok(ratios.collect())
    }
}

pub async fn run(settings: &Settings) -> Result<Vec<Ratio>> {
    let mut ratios = Vec::new();
    for (broker, product) in BROKERS {
        let wanted: Vec<_> = cases(broker)
            .filter(|(name, ..)| settings.wants(name))
            .collect();
        if !wanted.is_empty() {
            let mut arena = Arena::start(settings, product).await?;
            for (case, link, workers) in wanted {
                ratios.extend(arena.hold(&case, link, workers).await?);
            }
        }
    }
    if !ratios.is_empty() {
        print_headings("Case | Handfast | Against | Ratio");
    }
    for Ratio {
        case,
        ours,
        peer,
        spread,
    } in &ratios
    {
        println!("| {case} | {ours} | {peer} | {spread:.2} |");
    }
    Ok(ratios)
}
