//! Work that a broker refuses, often while it answers that all is well.

use std::time::Duration;

use handfast::participant::{Enlist, Finish};
use handfast::{ErrorKind, Message};
use handfast_chaos::eventually;
use handfast_chaos::servers::{ActiveMq, Product};

use crate::support::{Rig, assert_fails, drain, name, next, rigs, texts};

/// The shared brokers, and Classic again for a user who cannot have the fence.
async fn rigs_and_guest() -> impl Iterator<Item = Rig<'static>> {
    let classic = ActiveMq::shared(Product::Classic).await.unwrap();
    let guest = || Rig::at(classic, &classic.url().replace("admin:", "guest:"));
    rigs().await.chain(std::iter::once_with(guest))
}

#[tokio::test]
async fn one_refused_send_of_two_fails_the_branch_on_either_path() {
    for rig in rigs_and_guest().await {
        let (input, allowed) = (rig.queue_of("in", &["order"]).await, name("allowed"));
        let mut consumer = rig.consume(&input).await;
        let forbidden = name("forbidden");
        let sends = [(&*allowed, "a"), (&*forbidden, "b")];
        for sends in [sends, [sends[1], sends[0]]] {
            let test = rig.branch(&[&next(&mut consumer).await], &sends).await;
            assert_fails(test.prepare().await, ErrorKind::Setup, &forbidden);
            test.branch.rollback().await.unwrap();
            assert!(!rig.is_prepared(&test.context.xid).await);
            drop(test);

            let test = rig.branch(&[&next(&mut consumer).await], &sends).await;
            let failure = test.branch.commit_one_phase().await.unwrap_err();
            assert!(
                matches!(failure, handfast::participant::CommitFailure::RolledBack(_)),
                "{failure:?}"
            );
        }
        // The refusal is not held against the next branch on the connection.
        let test = rig
            .branch(&[&next(&mut consumer).await], &[(&allowed, "c")])
            .await;
        test.commit().await.unwrap();
        assert_eq!(rig.waiting(&allowed).await, ["c"]);
    }
}

#[tokio::test]
async fn one_refused_acknowledgement_of_two_fails_a_branch_with_no_sends() {
    let server = ActiveMq::shared(Product::Classic).await.unwrap();
    let rig = Rig::new(server);
    let mut consumer = rig
        .consume(&rig.queue_of("fickle", &["a", "b"]).await)
        .await;
    let both = [next(&mut consumer).await, next(&mut consumer).await];
    let test = rig.branch(&[&both[0], &both[1]], &[]).await;
    assert_fails(
        test.prepare().await,
        ErrorKind::Setup,
        "acknowledgement is refused",
    );
    test.branch.rollback().await.unwrap();
    assert!(consumer.acknowledge(&both).await.is_err());
    assert_eq!(rig.waiting(&both[0].source().to_string()).await, ["a", "b"]);
}

#[tokio::test]
async fn an_oversized_message_fails_its_branch_and_spares_the_connection() {
    for rig in rigs().await {
        let (rig, size) = match rig.is_artemis() {
            true => (rig.with("?max_frame_size=100000"), 100_000),
            false => (rig, 10 << 20),
        };
        let mut consumer = rig.consume(&rig.queue_of("in", &["order"]).await).await;
        let (delivery, output) = (next(&mut consumer).await, name("out"));
        let test = rig
            .branch(
                &[&delivery],
                &[(&output, "small"), (&output, &"x".repeat(size))],
            )
            .await;
        assert_fails(
            test.prepare().await,
            ErrorKind::Permanent,
            &format!("the limit is {size}"),
        );
        test.branch.rollback().await.unwrap();
        rig.branch(&[&delivery], &[(&output, "retry")])
            .await
            .commit()
            .await
            .unwrap();
        assert_eq!(rig.waiting(&output).await, ["retry"]);
    }
}

#[tokio::test]
async fn a_send_error_that_user_code_swallows_still_fails_the_branch() {
    for rig in rigs().await {
        let test = rig.branch(&[], &[(&name("out"), "fine")]).await;
        let unfit = Message::text("").with_correlation_id("x".repeat(70_000));
        let sent = test.guard(&rig.mq).await.unwrap().send("out", unfit).await;
        assert_fails(sent, ErrorKind::Permanent, "65535");
        assert_fails(test.prepare().await, ErrorKind::Permanent, "65535");
    }
}

#[tokio::test]
async fn a_queue_that_blocks_its_senders_fails_the_branch_and_gets_nothing_later() {
    for direct in rigs_and_guest().await {
        let (queue, big) = (name("blocking"), "x".repeat(200_000));
        let mut consumer = direct.consume(&queue).await;
        direct.send(&queue, [Message::text(&big)]).await.unwrap();
        let (rig, other) = (direct.with("?timeout=3"), name("other"));
        // Several chunks: Artemis stops reading only after the commands that it already has.
        let huge = "x".repeat(3 << 20);
        let mut sends = vec![(&*other, "a")];
        sends.extend([(&*queue, &*huge); 6]);
        let test = rig.branch(&[], &sends).await;
        assert_fails(test.prepare().await, ErrorKind::Unavailable, "");
        let _ = test.branch.rollback().await;
        drain(&mut consumer, 1).await;
        direct
            .mq
            .participant()
            .rollback(&test.context.xid, None)
            .await
            .unwrap();
        assert_eq!(direct.waiting(&other).await.len(), 0);
    }
}

#[tokio::test]
async fn a_full_queue_does_not_run_the_input_into_the_delivery_limit() {
    for rig in rigs().await {
        // Classic has no such limit, and its full queues block. A refusal is the nearest thing.
        let (output, kind) = match rig.is_artemis() {
            true => (
                rig.queue_of("full", &[&"x".repeat(200_000)]).await,
                ErrorKind::Unavailable,
            ),
            false => (name("forbidden"), ErrorKind::Setup),
        };
        let mut consumer = rig.consume(&rig.queue_of("in", &["patient"]).await).await;
        for _ in 0..15 {
            let test = rig
                .branch(&[&next(&mut consumer).await], &[(&output, "m")])
                .await;
            assert_fails(test.prepare().await, kind, &output);
            test.branch.rollback().await.unwrap();
        }
        let (delivery, roomy) = (next(&mut consumer).await, name("roomy"));
        rig.branch(&[&delivery], &[(&roomy, "m")])
            .await
            .commit()
            .await
            .unwrap();
        assert_eq!(rig.waiting(&roomy).await, ["m"]);
    }
}

/// Classic never expires a branch and keeps no heuristic record, so this runs only with Artemis.
#[tokio::test]
async fn artemis_expiry_deleted_queues_and_operators() {
    for &product in Product::covered()
        .iter()
        .filter(|&&product| product == Product::Artemis)
    {
        let builder = ActiveMq::builder(product).transaction_timeout(Duration::from_secs(2));
        let server = builder.start().await.unwrap();
        let rig = Rig::new(&server);
        a_slow_handler_cannot_outlast_its_branch(&rig).await;
        an_expired_branch_votes_no(&rig).await;
        a_deleted_queue_is_made_again(&rig).await;
        an_operators_rollback_is_heuristic(&rig).await;
    }
}

async fn a_slow_handler_cannot_outlast_its_branch(rig: &Rig<'_>) {
    let (queue, big) = (name("slow"), "x".repeat(3 << 20));
    let test = rig.branch(&[], &[(&queue, &big), (&queue, "early")]).await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    test.guard(&rig.mq)
        .await
        .unwrap()
        .send(&queue, Message::text("late"))
        .await
        .unwrap();
    test.branch.rollback().await.unwrap();
    assert_eq!(rig.waiting(&queue).await.len(), 0);
}

async fn an_expired_branch_votes_no(direct: &Rig<'_>) {
    let (rig, proxy) = direct.proxied("").await;
    let (left, right) = (
        rig.queue_of("left", &["l"]).await,
        rig.queue_of("right", &["r"]).await,
    );
    let (mut lefts, mut rights) = (rig.consume(&left).await, rig.consume(&right).await);
    let (l, r) = (next(&mut lefts).await, next(&mut rights).await);
    // The first consumer's acknowledgement travels with the prepare, after the second's.
    let held = proxy.hold(&left);
    let test = rig.branch(&[&l, &r], &[]).await;
    let (vote, ()) = tokio::join!(test.prepare(), async {
        held.fired().await;
        eventually("the branch to expire", async || {
            rig.server.log().contains("timed out")
        })
        .await;
        held.release();
    });
    assert!(vote.is_err());
    test.branch.rollback().await.unwrap();
    assert!(!l.is_held() && !r.is_held());
    assert_eq!(texts(&drain(&mut lefts, 1).await), ["l"]);
    assert_eq!(texts(&drain(&mut rights, 1).await), ["r"]);
}

async fn a_deleted_queue_is_made_again(rig: &Rig<'_>) {
    let queue = rig.queue_of("deleted", &["first"]).await;
    rig.server.delete_queue(&queue).await.unwrap();
    rig.send(&queue, [Message::text("second")]).await.unwrap();
    assert_eq!(rig.with("").waiting(&queue).await, ["second"]);
}

async fn an_operators_rollback_is_heuristic(rig: &Rig<'_>) {
    let test = rig.branch(&[], &[(&name("out"), "m")]).await;
    test.prepare().await.unwrap();
    rig.server.roll_back_prepared().await.unwrap();
    let (participant, xid) = (rig.mq.participant(), &test.context.xid);
    assert_eq!(test.branch.commit().await.unwrap(), Finish::Heuristic);
    assert_eq!(
        participant.commit(xid, None).await.unwrap(),
        Finish::Heuristic
    );
    participant.forget(xid).await.unwrap();
    assert!(!rig.is_prepared(xid).await);
}
