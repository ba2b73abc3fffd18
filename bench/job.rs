//! What a contender is asked to do. It travels as one line of seven words.

use std::fmt;
use std::str::FromStr;

use handfast::BoxError;

/// How a contender reaches the servers, and how it works.
#[derive(Clone)]
pub struct Setup {
    pub broker: String,
    pub database: String,
    pub workers: usize,
    pub batch: usize,
}

#[derive(Clone)]
pub struct Job {
    pub setup: Setup,
    pub from: String,
    pub to: String,
    pub messages: usize,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (setup, from, to, messages) = (&self.setup, &self.from, &self.to, self.messages);
        write!(f, "{} {} {from} {to} ", setup.broker, setup.database)?;
        write!(f, "{messages} {} {}", setup.workers, setup.batch)
    }
}

impl FromStr for Job {
    type Err = BoxError;

    fn from_str(line: &str) -> Result<Self, BoxError> {
        let words: Vec<_> = line.split(' ').collect();
        let [broker, database, from, to, messages, workers, batch] = words[..] else {
            return Err("a job has seven words".into());
        };
        Ok(Self {
            setup: Setup {
                broker: broker.into(),
                database: database.into(),
                workers: workers.parse()?,
                batch: batch.parse()?,
            },
            from: from.into(),
            to: to.into(),
            messages: messages.parse()?,
        })
    }
}
