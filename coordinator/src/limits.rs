//! Bounding a call: in time, and against its panics.

use std::convert::identity;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::coop::unconstrained;
use tokio::time::{Sleep, sleep};

use crate::ResourceError;

/// Gives `None` if the alarm rings first. Most calls are ready at once, and never set it.
pub(crate) fn before<T>(
    set_alarm: impl Fn() -> Sleep,
    mut work: impl Future<Output = T> + Unpin,
) -> impl Future<Output = Option<T>> {
    let mut alarm = None;
    poll_fn(move |context| match work.poll_unpin(context) {
        Poll::Ready(done) => Poll::Ready(Some(done)),
        // Work that uses up the task's budget must not keep the alarm from ringing.
        Poll::Pending => alarm
            .get_or_insert_with(|| Box::pin(unconstrained(set_alarm())))
            .poll_unpin(context)
            .map(|()| None),
    })
}

/// Turns a panic in a participant into the failure that `failed` makes. Unwinding instead would
/// leave the transaction's other branches with nobody to finish them.
pub(crate) fn contained<T, E>(
    call: impl Future<Output = Result<T, E>>,
    failed: impl FnOnce(ResourceError) -> E,
) -> impl Future<Output = Result<T, E>> {
    AssertUnwindSafe(call).catch_unwind().map(|answer| {
        answer.unwrap_or_else(|_| Err(failed(ResourceError::permanent("the participant panicked"))))
    })
}

/// Fails as [`Unavailable`](crate::ErrorKind::Unavailable) unless `work` is done within `limit`.
pub fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, ResourceError>>,
) -> impl Future<Output = Result<T, ResourceError>> {
    // Unboxed, each level of nesting would multiply the size of the caller's future.
    let work = contained(Box::pin(work), identity);
    let silence = move || ResourceError::unavailable(format!("no answer within {limit:.1?}"));
    before(move || sleep(limit), work).map(move |answer| answer.ok_or_else(silence)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_never_waits_still_times_out() {
        let busy = within::<()>(Duration::from_millis(20), async {
            loop {
                tokio::task::coop::consume_budget().await;
            }
        });
        assert!(busy.await.unwrap_err().to_string().contains("no answer"));
    }
}
