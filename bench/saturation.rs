//! How many two-phase commits one log takes, when the participants do nothing.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use handfast::participant::{
    Branch, BranchContext, CommitFailure, Content, Enlist, Finish, Participant, Scan, Vote, Work,
};
use handfast::{Coordinator, ResourceError, Xid};
use handfast_chaos::PATIENCE;
use handfast_chaos::servers::Postgres as Server;
use tokio::task::JoinSet;

use crate::summary::{Spread, print_headings};
use crate::{Result, Settings};

const IN_FLIGHT: [usize; 5] = [1, 8, 64, 512, 4096];
/// Short, so that the rows' deletion is part of the cost.
const RETENTION: Duration = Duration::from_secs(1);

pub async fn run(settings: &Settings) -> Result<()> {
    let server = Server::start().await?;
    let builder =
        Coordinator::builder("idle", &server.fresh_database().await?).retention(RETENTION);
    let coordinator = builder
        .register(&Idle("a"))
        .register(&Idle("b"))
        .start()
        .await?;
    print_headings("Transactions in flight | Commits/s");
    for in_flight in IN_FLIGHT {
        let mut rates = Vec::new();
        for _ in 0..settings.rounds {
            let (began_at, mut clients) = (Instant::now(), JoinSet::new());
            let until = began_at + Duration::from_secs_f64(settings.seconds);
            for _ in 0..in_flight {
                clients.spawn(commit_until(coordinator.clone(), until));
            }
            let commits = clients.join_all().await.into_iter().sum::<Result<u32>>()?;
            rates.push(f64::from(commits) / began_at.elapsed().as_secs_f64());
        }
        println!("| {in_flight} | {} |", Spread::of(rates.into_iter()));
    }
    coordinator.shutdown(PATIENCE).await;
    Ok(())
}

async fn commit_until(coordinator: Coordinator, until: Instant) -> Result<u32> {
    let mut commits = 0;
    while Instant::now() < until {
        let tx = coordinator.begin()?;
        tx.enlist(&Idle("a")).await?;
        tx.enlist(&Idle("b")).await?;
        tx.commit().await?;
        commits += 1;
    }
    Ok(commits)
}

/// A resource, and each of its branches. It agrees to everything.
#[derive(Clone, Copy)]
struct Idle(&'static str);

impl Enlist for Idle {
    type Guard<'t> = ();

    fn participant(&self) -> Arc<dyn Participant> {
        Arc::new(*self)
    }

    fn access<'t>(
        &self,
        _: &'t (dyn Any + Send + Sync),
        _: &'t BranchContext,
    ) -> BoxFuture<'t, Result<(), ResourceError>> {
        Box::pin(async { Ok(()) })
    }
}

#[async_trait]
impl Participant for Idle {
    fn name(&self) -> &str {
        self.0
    }

    async fn start(&self, _: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        Ok(Box::new(*self))
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        let (server, prepared) = (self.0.into(), Vec::new());
        Ok(Scan { server, prepared })
    }

    async fn commit(&self, _: &Xid, _: Option<&str>) -> Result<Finish, ResourceError> {
        Ok(Finish::UnknownXid)
    }

    async fn rollback(&self, _: &Xid, _: Option<&str>) -> Result<Finish, ResourceError> {
        Ok(Finish::UnknownXid)
    }

    async fn forget(&self, _: &Xid) -> Result<(), ResourceError> {
        Ok(())
    }
}

#[async_trait]
impl Branch for Idle {
    fn work(&self) -> &(dyn Any + Send + Sync) {
        self
    }

    async fn end(&self) -> Result<Work, ResourceError> {
        let (content, can_prepare) = (Content::Rows, true);
        Ok(Work {
            content,
            can_prepare,
        })
    }

    async fn prepare(&self) -> Result<Vote, ResourceError> {
        let (server, receipt) = (self.0.into(), None);
        Ok(Vote::Prepared { server, receipt })
    }

    async fn commit(&self) -> Result<Finish, ResourceError> {
        Ok(Finish::Done)
    }

    async fn commit_one_phase(&self) -> Result<(), CommitFailure> {
        Ok(())
    }

    async fn rollback(&self) -> Result<Finish, ResourceError> {
        Ok(Finish::Done)
    }
}
