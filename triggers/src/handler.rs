//! Users' async functions, and the boxed form in which the runtime calls them.

use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use handfast_coordinator::Transaction;

use crate::received::sealed::{Blamed, Positioned};
use crate::{Failure, Fault, Input, Resolution};

/// An async function or closure in one of two shapes, where `S` is the trigger's
/// [state](crate::Trigger::state) and `M` an [`Input`]:
///
/// ```text
/// async fn(tx: &Transaction, state: S, message: M) -> Result<(), Fault>
/// async fn(tx: &Transaction, message: M) -> Result<(), Fault>
/// ```
///
/// A catch handler takes a [`Failure`] for the message, and returns a [`Resolution`]. A closure
/// must spell out the types of its arguments. `Shape` is inferred.
#[diagnostic::on_unimplemented(
    note = "write `async fn(&Transaction, State, Received<T>) -> Result<(), Fault>`; the state may be left out",
    note = "the function must be `Clone`, its future `Send`, and `.state(…)` must come before it"
)]
pub trait Handler<S, M, R, Shape>: Clone + Send + Sync + 'static {
    /// Calls the function.
    fn call<'a>(&self, tx: &'a Transaction, state: &S, input: M)
    -> BoxFuture<'a, Result<R, Fault>>;
}

/// `AsyncFn` cannot say that its future is `Send`, so these name the future for one lifetime.
pub trait WithState<'a, S, M, R>: FnOnce(&'a Transaction, S, M) -> Self::Future {
    type Future: Future<Output = Result<R, Fault>> + Send + 'a;
}

impl<'a, S, M, R, F, Fut> WithState<'a, S, M, R> for F
where
    F: FnOnce(&'a Transaction, S, M) -> Fut,
    Fut: Future<Output = Result<R, Fault>> + Send + 'a,
{
    type Future = Fut;
}

pub trait WithoutState<'a, M, R>: FnOnce(&'a Transaction, M) -> Self::Future {
    type Future: Future<Output = Result<R, Fault>> + Send + 'a;
}

impl<'a, M, R, F, Fut> WithoutState<'a, M, R> for F
where
    F: FnOnce(&'a Transaction, M) -> Fut,
    Fut: Future<Output = Result<R, Fault>> + Send + 'a,
{
    type Future = Fut;
}

impl<S: Clone, M, R, F> Handler<S, M, R, (S, M)> for F
where
    F: for<'a> WithState<'a, S, M, R> + Clone + Send + Sync + 'static,
{
    fn call<'a>(
        &self,
        tx: &'a Transaction,
        state: &S,
        input: M,
    ) -> BoxFuture<'a, Result<R, Fault>> {
        Box::pin(self.clone()(tx, state.clone(), input))
    }
}

impl<S, M, R, F> Handler<S, M, R, (M,)> for F
where
    F: for<'a> WithoutState<'a, M, R> + Clone + Send + Sync + 'static,
{
    fn call<'a>(&self, tx: &'a Transaction, _: &S, input: M) -> BoxFuture<'a, Result<R, Fault>> {
        Box::pin(self.clone()(tx, input))
    }
}

/// A handler bound to its state.
pub(crate) struct Bound<H, S, M, Shape> {
    handler: H,
    state: S,
    signature: PhantomData<fn(M, Shape)>,
}

impl<H, S, M, Shape> Bound<H, S, M, Shape> {
    pub(crate) fn new(handler: H, state: S) -> Self {
        Self {
            handler,
            state,
            signature: PhantomData,
        }
    }
}

pub(crate) trait Handle: Send + Sync {
    fn sees_joins(&self) -> bool;

    fn handle<'a>(
        &'a self,
        tx: &'a Transaction,
        messages: Positioned,
    ) -> BoxFuture<'a, Result<(), Blamed>>;
}

impl<H: Handler<S, M, (), Shape>, S: Send + Sync, M: Input, Shape> Handle
    for Bound<H, S, M, Shape>
{
    fn sees_joins(&self) -> bool {
        M::SEES_JOINS
    }

    fn handle<'a>(
        &'a self,
        tx: &'a Transaction,
        messages: Positioned,
    ) -> BoxFuture<'a, Result<(), Blamed>> {
        Box::pin(async move {
            let received = messages.iter().map(|(_, joined)| joined.last.clone());
            let received: Vec<_> = received.collect();
            let calls = contained(async { Ok(M::calls(messages)) }).await??;
            let is_one_each = calls.len() == received.len();
            for ((culprit, input), received) in calls.into_iter().zip(&received) {
                let call = contained(async { self.handler.call(tx, &self.state, input).await });
                crate::telemetry::traced(tx, is_one_each.then_some(received), call)
                    .await
                    .map_err(|fault| Blamed { fault, culprit })?;
            }
            Ok(())
        })
    }
}

pub(crate) trait Catch: Send + Sync {
    fn catch<'a>(
        &'a self,
        tx: &'a Transaction,
        failure: Failure,
    ) -> BoxFuture<'a, Result<Resolution, Fault>>;
}

impl<H: Handler<S, Failure, Resolution, Shape>, S: Send + Sync, Shape> Catch
    for Bound<H, S, Failure, Shape>
{
    fn catch<'a>(
        &'a self,
        tx: &'a Transaction,
        failure: Failure,
    ) -> BoxFuture<'a, Result<Resolution, Fault>> {
        Box::pin(contained(async move {
            self.handler.call(tx, &self.state, failure).await
        }))
    }
}

/// Turns a panic in user code into a fault.
pub(crate) async fn contained<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let answer = AssertUnwindSafe(work).catch_unwind().await;
    answer.unwrap_or_else(|payload| Err(Fault::of_panic(&*payload)))
}
