use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use handfast_chaos::servers::process::Signal;
use handfast_coordinator::Coordinator;
use handfast_participants::{Body, Message, Value};
use tokio::io::AsyncReadExt;

use crate::project::{Project, numbers};

#[tokio::test]
async fn every_body_prints_as_one_line() {
    let project = Project::new().await;
    let broker = project.broker();
    let builder = Coordinator::builder("test", &project.url).register(&broker);
    let transaction = builder.start().await.unwrap().begin().unwrap();
    for message in [
        Message::text("two\nlines"),
        Message::text(r#"{"a":"\n"}"#),
        Message::text(""),
        Message::bytes(&b"readable"[..]),
        Message::bytes(&b"\xff\x00"[..]),
        Message::new(Body::Map(BTreeMap::from([("n".into(), Value::Int(1))]))),
    ] {
        transaction
            .enlist(&broker)
            .await
            .unwrap()
            .send("in", message)
            .await
            .unwrap();
    }
    transaction.commit().await.unwrap();
    let expected = r#""two\nlines"
{"a":"\n"}

readable
base64:/wA=
{"n":{"int":1}}
"#;
    assert_eq!(project.drain().await, expected);
}

#[tokio::test]
async fn escapes_are_spelled_out_on_a_terminal_only() {
    let project = Project::new().await;
    let hostile = "\x1b[2J\u{9b}31m\x07é\n";
    project.send(hostile).await;
    assert_eq!(project.drain().await, hostile);

    project.send(hostile).await;
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut receive = project.command("receive mq/in --until-empty");
    assert!(
        receive
            .stdout(terminal.slave)
            .status()
            .await
            .unwrap()
            .success()
    );
    let shown = BufReader::new(File::from(terminal.master)).lines().next();
    assert_eq!(shown.unwrap().unwrap(), r"\u{1b}[2J\u{9b}31m\u{7}é");
}

#[tokio::test]
async fn a_reader_that_leaves_early_takes_only_what_it_read() {
    let project = Project::new().await;
    project.send(numbers(300)).await;
    let mut receive = project.command("receive mq/in --until-empty");
    let mut receive = receive
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut read = [0; 4];
    receive
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut read)
        .await
        .unwrap();

    let ended = receive.wait_with_output().await.unwrap();
    assert_eq!(ended.status.code(), Some(1), "{ended:?}");
    assert!(String::from_utf8_lossy(&ended.stderr).contains("still in the queue"));
    assert_eq!(
        String::from_utf8_lossy(&read) + &*project.drain().await,
        numbers(300)
    );
}

#[tokio::test]
async fn a_reader_that_waits_for_the_exit_gets_everything() {
    let project = Project::new().await;
    project.send(numbers(100)).await;
    let mut receive = project.command("receive mq/in --until-empty");
    let mut receive = receive.stdout(Stdio::piped()).spawn().unwrap();
    assert!(receive.wait().await.unwrap().success());
    assert_eq!(
        receive.wait_with_output().await.unwrap().stdout,
        numbers(100).as_bytes()
    );
}

#[tokio::test]
async fn it_waits_for_messages_until_a_signal_and_consumes_what_it_printed() {
    let project = Project::new().await;
    let mut receive = project.spawn("receive mq/in");
    for body in ["first", "second"] {
        project.send(body).await;
        receive.says(body).await.unwrap();
    }
    receive.signal(Signal::SIGTERM);
    receive.succeeds().await.unwrap();
    assert_eq!(project.drain().await, "");
}

#[tokio::test]
async fn a_subscription_collects_a_topic() {
    let project = Project::new().await;
    let receive = async || {
        project
            .run("receive mq/topic:news:desk --until-empty", "")
            .await
    };
    assert_eq!(receive().await.succeeded(), "");
    project.run("send mq/topic:news", "extra").await.succeeded();
    assert_eq!(receive().await.succeeded(), "extra\n");
}
