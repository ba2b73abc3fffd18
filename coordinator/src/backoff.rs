//! Pauses between retries.

use std::time::Duration;

/// Pauses that double up to a ceiling. Each is cut by up to half at random, so that callers who
/// failed together do not retry together.
#[derive(Clone, Debug)]
pub struct Backoff {
    next: Duration,
    ceiling: Duration,
}

impl Backoff {
    /// Starts at `first`.
    pub fn new(first: Duration, ceiling: Duration) -> Self {
        Self {
            next: first.min(ceiling),
            ceiling,
        }
    }

    /// The next pause.
    pub fn next_pause(&mut self) -> Duration {
        let pause = rand::random_range(self.next / 2..=self.next);
        self.next = self.next.saturating_mul(2).min(self.ceiling);
        pause
    }

    /// Sleeps for the next pause.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }
}
