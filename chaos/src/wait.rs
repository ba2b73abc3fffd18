use std::time::Duration;

use crate::{Error, Result};

/// How long the waits in this crate last. It is generous because only a failure uses it up.
pub const PATIENCE: Duration = Duration::from_secs(120);

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Polls until `probe` gives a value, or fails after [`PATIENCE`], even if a probe hangs.
pub async fn wait_for<T, F>(what: &str, mut probe: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Option<T>>,
{
    let polling = async {
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some(value) = probe().await {
                return value;
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    };
    tokio::time::timeout(PATIENCE, polling)
        .await
        .map_err(|_| Error::TimedOut(what.to_owned()))
}

/// Asserts that `condition` comes true within [`PATIENCE`].
///
/// ```
/// # #[tokio::main] async fn main() {
/// let started = std::time::Instant::now();
/// handfast_chaos::eventually("time to pass", async || started.elapsed().as_millis() > 10).await;
/// # }
/// ```
///
/// # Panics
///
/// If it does not, naming `what`.
pub async fn eventually<F>(what: &str, mut condition: impl FnMut() -> F)
where
    F: Future<Output = bool>,
{
    eventually_some(what, || {
        let holds = condition();
        async { holds.await.then_some(()) }
    })
    .await;
}

/// Asserts that `probe` gives a value within [`PATIENCE`], and returns it.
///
/// # Panics
///
/// If it does not, naming `what`.
#[expect(clippy::panic, reason = "this is an assertion for tests")]
pub async fn eventually_some<T, F>(what: &str, probe: impl FnMut() -> F) -> T
where
    F: Future<Output = Option<T>>,
{
    wait_for(what, probe)
        .await
        .unwrap_or_else(|error| panic!("{error}"))
}
