//! Several processes commit one branch on Classic, which may hide its sends if two commits overlap.

use futures_util::future::join_all;
use handfast::ResourceError;
use handfast::conformance::TestBranch;
use handfast::participant::{Enlist, Finish};
use handfast_chaos::servers::{ActiveMq, Product};

use crate::support::{Rig, name};

struct Prepared {
    test: TestBranch,
    receipt: Option<String>,
}

impl Prepared {
    async fn sending(owner: &Rig<'_>, queue: &str) -> Self {
        let test = owner.branch(&[], &[(queue, "m")]).await;
        let (_, receipt) = test.prepare().await.unwrap();
        Self { test, receipt }
    }

    async fn commit_from(&self, rival: &Rig<'_>) -> Result<Finish, ResourceError> {
        let (xid, receipt) = (&self.test.context.xid, self.receipt.as_deref());
        rival.mq.participant().commit(xid, receipt).await
    }
}

async fn classic() -> Rig<'static> {
    Rig::new(ActiveMq::shared(Product::Classic).await.unwrap())
}

/// A loser may find the branch gone, or lose its connection to the winner.
#[track_caller]
fn assert_no_overlap(answers: &[Result<Finish, ResourceError>]) {
    let overlaps = |error: &ResourceError| error.to_string().contains("overlap");
    let mut errors = answers.iter().filter_map(|answer| answer.as_ref().err());
    assert!(!errors.any(overlaps), "{answers:?}");
}

#[tokio::test]
async fn a_recoverer_does_not_overlap_the_owner() {
    let (owner, queue) = (classic().await, name("lingering"));
    let (prepared, rival) = (Prepared::sending(&owner, &queue).await, owner.with(""));
    let answers = tokio::join!(prepared.test.branch.commit(), prepared.commit_from(&rival));
    assert_no_overlap(&<[_; 2]>::from(answers));
    assert_eq!(owner.waiting(&queue).await, ["m"]);
}

#[tokio::test]
async fn recoverers_do_not_overlap_each_other() {
    // A commit that an operator decided has no receipt.
    for has_receipt in [true, false] {
        let (owner, queue) = (classic().await, name("lingering"));
        let mut prepared = Prepared::sending(&owner, &queue).await;
        prepared.receipt.take_if(|_| !has_receipt);
        let rivals = [(); 3].map(|()| owner.with(""));
        assert_no_overlap(&join_all(rivals.iter().map(|it| prepared.commit_from(it))).await);
        assert_eq!(owner.waiting(&queue).await, ["m"]);
    }
}

#[tokio::test]
async fn an_owner_that_wakes_during_a_recoverers_commit_stays_out_of_it() {
    let (direct, queue) = (classic().await, name("lingering"));
    let (owner, proxy) = direct.proxied("").await;
    let prepared = Prepared::sending(&owner, &queue).await;
    proxy.delay(std::time::Duration::from_millis(250));
    let answers = tokio::join!(prepared.test.branch.commit(), prepared.commit_from(&direct));
    assert_no_overlap(&<[_; 2]>::from(answers));
    assert_eq!(direct.waiting(&queue).await, ["m"]);
}

#[tokio::test]
async fn one_recoverer_commits_many_branches_of_one_connection_at_once() {
    let (owner, queue) = (classic().await.with("?connections=1"), name("many"));
    let branches = join_all((0..20).map(|_| Prepared::sending(&owner, &queue))).await;
    let rival = owner.with("");
    for answer in join_all(branches.iter().map(|it| it.commit_from(&rival))).await {
        assert_eq!(answer.unwrap(), Finish::Done);
    }
    assert_eq!(rival.waiting(&queue).await, ["m"; 20]);
}

#[tokio::test]
async fn a_branch_that_is_gone_costs_its_owner_no_connection() {
    let (owner, queue) = (classic().await.with("?connections=1"), name("gone"));
    let gone = Prepared::sending(&owner, &queue).await;
    gone.test.branch.commit().await.unwrap();
    let next = Prepared::sending(&owner, &queue).await;
    let answer = gone.commit_from(&owner.with("")).await;
    assert_eq!(answer.unwrap(), Finish::UnknownXid);
    assert_eq!(next.test.branch.commit().await.unwrap(), Finish::Done);
}
