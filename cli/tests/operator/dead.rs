//! `dead`.

use handfast_chaos::Proxy;
use handfast_participants::{Broker, Message};
use serde_json::json;

use crate::scene::*;

const RELAY: [&str; 2] = ["--sql", "insert into t values ($1::int)"];

/// Relays the bodies, of which those that are no numbers become dead letters.
pub async fn relay(scene: &Scene, from: &str) {
    let mut relay = scene.command(&format!("relay {from} --until-empty --db db"));
    let output = relay.args(RELAY).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Lists, shows, replays and discards on whichever broker `mq` is.
pub async fn exercise(scene: &Scene, queue: &str) {
    let from = format!("mq/{queue}");
    let bodies = "one\n2\n\x1b[2Jthree\nfour\nfive";
    scene.run(&format!("send {from}"), bodies).await.succeeded();
    relay(scene, &from).await;
    let letters = scene.json(&format!("dead list {from}")).await;
    assert_eq!(letters.as_array().unwrap().len(), 4, "{letters}");
    let id = |index: usize| letters[index]["id"].as_str().unwrap();
    let shown = scene
        .ok(&format!("dead show {from} {}", &id(1)[..13]))
        .await;
    assert!(
        shown.contains("invalid input syntax for type integer"),
        "{shown}"
    );
    assert!(
        shown.contains(r"body        \u{1b}[2Jthree") && !shown.contains('\x1b'),
        "{shown}"
    );

    scene
        .fails(
            &format!("dead discard {from} {}", id(2)),
            1,
            "deletes for good",
        )
        .await;
    let discarded = scene
        .json(&format!("dead discard {from} {} --yes", id(2)))
        .await;
    assert_eq!(discarded, json!({ "discarded": 1 }));
    scene
        .fails(
            &format!("dead replay {from} {}", id(2)),
            1,
            "matches no letter",
        )
        .await;
    scene.ok(&format!("dead replay {from} {}", id(3))).await;
    let replayed = scene.ok(&format!("dead replay {from}.dead --all")).await;
    assert_eq!(replayed, "letters replayed: 2\n");
    let back = scene.ok(&format!("receive {from} --until-empty")).await;
    assert_eq!(back, "five\none\n\x1b[2Jthree\n");
    assert_eq!(scene.json(&format!("dead list {from}")).await, json!([]));
}

#[tokio::test]
async fn letters_are_listed_with_their_faults_replayed_and_discarded() {
    exercise(&Scene::new().await, "in").await;
}

#[tokio::test]
async fn a_replay_that_is_killed_at_its_commit_loses_and_repeats_nothing() {
    let scene = Scene::new().await;
    scene.send("one\ntwo").await;
    relay(&scene, "mq/in").await;
    let proxy = Proxy::to(&scene.mq).await.unwrap();
    let (log, mq) = (&scene.log, proxy.url_for(&scene.mq));
    scene.configure(format!("log = '{log}'\n[resources]\nmq = '{mq}'"));
    let commit = proxy.hold(".acknowledge(");
    let mut replay = scene.spawn("dead replay mq/in --all");
    commit.fired().await;
    replay.kill().await.unwrap();
    proxy.reset();

    scene.point(log, None);
    handfast_chaos::eventually("the replay", async || {
        scene.ok("dead replay mq/in --all").await;
        scene.json("dead list mq/in").await == json!([])
    })
    .await;
    let back = scene.broker().browse("in", 10).await.unwrap();
    let properties = |message: &Message| message.properties.len();
    assert_eq!(back.iter().map(properties).collect::<Vec<_>>(), [0, 0]);
    assert_eq!(scene.drain().await, "one\ntwo\n");
}

#[tokio::test]
async fn a_subscriptions_letter_is_not_replayed_to_the_whole_topic() {
    let scene = Scene::new().await;
    let broker: Broker = scene.broker();
    broker.subscribe("news", "desk").await.unwrap();
    scene.run("send mq/topic:news", "one").await.succeeded();
    relay(&scene, "mq/topic:news:desk").await;
    let replay = "dead replay mq/topic:news:desk --all";
    scene.fails(replay, 1, "name a destination").await;
    scene.ok(&format!("{replay} --to in")).await;
    assert_eq!(scene.drain().await, "one\n");
}
