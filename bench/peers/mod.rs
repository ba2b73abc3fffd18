//! The peers that are written in Rust, as a careful user of each tool would write them.

pub mod bare;
pub mod pgmq;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use crate::Result;
use crate::job::Job;

/// How many of a job's messages are left, and how long one worker's transactions took.
struct Tally {
    left: Arc<AtomicUsize>,
    latencies: Vec<Duration>,
}

impl Tally {
    fn has_work(&self) -> bool {
        self.left.load(Ordering::Relaxed) > 0
    }

    fn note(&mut self, messages: usize, began_at: Instant) {
        self.left.fetch_sub(messages, Ordering::Relaxed);
        self.latencies
            .extend((messages > 0).then(|| began_at.elapsed()));
    }
}

/// Runs the job's workers, each as a task, and returns their latencies.
async fn in_parallel<F>(job: &Job, work: impl Fn(Job, Tally) -> F) -> Result<Vec<Duration>>
where
    F: Future<Output = Result<Tally>> + Send + 'static,
{
    let (left, mut workers) = (Arc::new(AtomicUsize::new(job.messages)), JoinSet::new());
    for _ in 0..job.setup.workers {
        let (left, latencies) = (left.clone(), Vec::new());
        workers.spawn(work(job.clone(), Tally { left, latencies }));
    }
    let mut latencies = Vec::new();
    while let Some(tally) = workers.join_next().await {
        latencies.extend(tally??.latencies);
    }
    Ok(latencies)
}
