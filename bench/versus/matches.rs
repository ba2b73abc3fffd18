//! The cases, and who meets whom in each.

use handfast_chaos::servers::Product;

use Entrant::{Handfast, Narayana, Peer, TwoPhase};

const BATCH: usize = 64;
const LINKS: [&str; 2] = ["near", "far"];
const WORKERS: [usize; 4] = [1, 4, 8, 32];

/// Every mix of store, CMR and async prepare.
const NARAYANAS: [&str; 12] = [
    "files",
    "files+async",
    "files+cmr",
    "files+cmr+async",
    "jdbc",
    "jdbc+async",
    "jdbc+cmr",
    "jdbc+cmr+async",
    "journal",
    "journal+async",
    "journal+cmr",
    "journal+cmr+async",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Venue {
    ActiveMq(Product),
    BuiltIn,
    RabbitMq,
    Nats,
}

pub const VENUES: [(&str, Venue); 5] = [
    ("classic", Venue::ActiveMq(Product::Classic)),
    ("artemis", Venue::ActiveMq(Product::Artemis)),
    ("pgmq", Venue::BuiltIn),
    ("rabbitmq", Venue::RabbitMq),
    ("nats", Venue::Nats),
];

pub struct Case {
    pub name: String,
    pub venue: Venue,
    pub is_far: bool,
    pub workers: usize,
}

/// A contender, and how many messages it puts in a transaction.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Entrant {
    /// With the log in the rows' database.
    Handfast(&'static str, usize),
    /// A handler, with the log in another database.
    TwoPhase,
    Narayana(&'static str, usize),
    Peer(&'static str, usize),
}

impl Entrant {
    pub fn batch(self) -> usize {
        match self {
            Handfast(_, batch) | Narayana(_, batch) | Peer(_, batch) => batch,
            TwoPhase => 1,
        }
    }

    pub fn is_ours(self) -> bool {
        matches!(self, Handfast(..) | TwoPhase)
    }

    pub fn name(self) -> String {
        let name = match self {
            Handfast(style, _) | Peer(style, _) => style.to_owned(),
            TwoPhase => "handler, two-phase".to_owned(),
            Narayana(options, _) => format!("Narayana {options}"),
        };
        match self.batch() {
            1 => name,
            batch => format!("{name}, {batch} a batch"),
        }
    }
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (name, venue) in VENUES {
        for link in LINKS {
            for workers in WORKERS {
                let is_held = match venue {
                    Venue::ActiveMq(_) => true,
                    Venue::BuiltIn => link == "near" && [1, 8].contains(&workers),
                    Venue::RabbitMq | Venue::Nats => (link, workers) == ("near", 8),
                };
                cases.extend(is_held.then(|| Case {
                    name: format!("{name}/{link}/{workers}"),
                    venue,
                    is_far: link == "far",
                    workers,
                }));
            }
        }
    }
    cases
}

impl Case {
    /// Each of ours, with the peers of which it has to beat the best.
    pub fn matches(&self, tries_every_mix: bool) -> Vec<(Entrant, Vec<Entrant>)> {
        let pgmq = |batch| vec![Peer("pgmq read", batch), Peer("pgmq pop", batch)];
        let bare = |batch| vec![Peer("bare client", batch)];
        match self.venue {
            Venue::ActiveMq(_) => self.against_narayana(tries_every_mix),
            Venue::BuiltIn => vec![
                (Handfast("handler", 1), pgmq(1)),
                (Handfast("handler", BATCH), pgmq(1)),
                (Handfast("whole-batch", BATCH), pgmq(1)),
                (Handfast("whole-batch", BATCH), pgmq(BATCH)),
            ],
            Venue::RabbitMq | Venue::Nats => vec![
                (Handfast("handler", 1), bare(1)),
                (Handfast("whole-batch", BATCH), bare(BATCH)),
            ],
        }
    }

    fn against_narayana(&self, tries_every_mix: bool) -> Vec<(Entrant, Vec<Entrant>)> {
        let mixes = |start: &str, is_wanted: fn(&str) -> bool| {
            let mixes = NARAYANAS
                .into_iter()
                .filter(|it| it.starts_with(start) && is_wanted(it));
            mixes
                .map(|options| Narayana(options, 1))
                .collect::<Vec<_>>()
        };
        let fastest = mixes(if tries_every_mix { "" } else { "journal+cmr" }, |_| true);
        let log_in_postgres = match tries_every_mix {
            true => mixes("jdbc", |options| !options.contains("cmr")),
            false => vec![Narayana("jdbc", 1)],
        };
        let batched = vec![Narayana("journal+cmr+async", BATCH)];
        let mut matches = vec![
            (Handfast("relay", 1), fastest.clone()),
            (Handfast("handler", 1), fastest.clone()),
        ];
        if self.workers == 8 {
            matches.extend([
                (Handfast("relay", BATCH), batched.clone()),
                (Handfast("whole-batch", BATCH), batched),
            ]);
        }
        if self.workers == 8 && !self.is_far {
            matches.extend([
                (Handfast("handler", 1), log_in_postgres.clone()),
                (TwoPhase, log_in_postgres),
                (Handfast("handler", BATCH), fastest.clone()),
                (Handfast("relay", BATCH), fastest),
            ]);
        }
        matches
    }
}
