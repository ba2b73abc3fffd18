//! What publishers are told.

use handfast::{
    ErrorDocument, ErrorDocuments, Fault, Message, Received, Status, Transaction, Trigger,
};
use serde_json::{Value, json};

use crate::rig::{HOUR, Rig, number, on_every_broker};

#[derive(Debug, thiserror::Error)]
#[error("no such customer")]
struct Unknown(#[source] std::fmt::Error);

async fn refuse(_: &Transaction, n: Received<i32>) -> Result<(), Fault> {
    match *n {
        0 => Err(Fault::transient("still busy")),
        _ => Err(Unknown(std::fmt::Error).into()),
    }
}

pub async fn documents(rig: &Rig, client: &str) -> Vec<Value> {
    let messages = rig
        .mq
        .browse(&format!("errors.{client}"), 100)
        .await
        .unwrap();
    messages.iter().map(|it| it.parse_json().unwrap()).collect()
}

#[tokio::test]
async fn one_goes_to_errors_to_or_else_to_the_publisher() {
    on_every_broker(async |rig| {
        let (publisher, support) = (&rig.site.name, rig.queue("support"));
        let mut fatal = number(1).with_id("m1").with_activation("a1");
        fatal.envelope.event_id = Some(i64::MAX);
        rig.send([fatal, number(0).with_errors_to(&support)]).await;
        rig.drain(rig.trigger().max_attempts(2), refuse).await;

        let [document] = &documents(&rig, publisher).await[..] else {
            panic!()
        };
        let expected = json!({
            "adapterType": "Handfast",
            "errorCategory": "Application",
            "errorText": "no such customer",
            "eventID": i64::MAX,
            "_env": {
                "uuid": document["_env"]["uuid"].as_str().unwrap(),
                "pubId": publisher,
                "destId": publisher,
                "activation": "a1",
                "tag": null,
            },
            "messageId": "m1",
            "queue": rig.queue("in"),
        });
        assert_eq!(*document, expected);
        let [exhausted] = &documents(&rig, &support).await[..] else {
            panic!()
        };
        assert_eq!(exhausted["errorText"], "still busy");
        assert_eq!(rig.waiting("in.dead").await, [1, 0]);
        let can_tell = rig.mq.has_consumer(&support).await.unwrap().is_some();
        assert_eq!(rig.warnings().contains("nobody subscribes"), can_tell);
    })
    .await;
}

#[tokio::test]
async fn the_setting_adds_the_stack_trace_or_turns_them_off() {
    on_every_broker(async |rig| {
        for setting in [ErrorDocuments::Off, ErrorDocuments::WithStackTrace] {
            rig.send([number(1)]).await;
            rig.drain(rig.trigger().error_documents(setting), refuse)
                .await;
        }
        let [document] = &documents(&rig, &rig.site.name).await[..] else {
            panic!()
        };
        assert!(
            document["errorText"]
                .as_str()
                .unwrap()
                .contains("\ncaused by: ")
        );
        assert_eq!(rig.waiting("in.dead").await, [1, 1]);
    })
    .await;
}

#[tokio::test]
async fn a_subscriber_gets_them_typed_and_its_own_failure_begets_none() {
    on_every_broker(async |rig| {
        let subscriber = Trigger::new("errors").from_errors(&rig.mq, &rig.site.name);
        let fail = async |_: &Transaction, rig: Rig, document: Received<ErrorDocument>| {
            rig.note(document.error_text.as_deref().unwrap());
            Err("the subscriber fails too".into())
        };
        let subscriber = rig.start(subscriber.state(rig.clone()), fail).await;
        let forwarded = Message::text("{}").with_document_type(ErrorDocument::TYPE);
        rig.send([number(1), forwarded]).await;
        rig.drain(rig.trigger(), refuse).await;
        rig.await_note("no such customer").await;
        handfast_chaos::eventually("its burial", async || {
            subscriber.counts().dead_lettered == 1
        })
        .await;
        subscriber.shutdown(HOUR).await.unwrap();
        assert_eq!(rig.notes().len(), 1);
        assert_eq!(documents(&rig, &rig.site.name).await.len(), 0);
        assert_eq!(
            documents(&rig, &format!("{}.dead", rig.site.name))
                .await
                .len(),
            1
        );
        assert!(!rig.warnings().contains("nobody subscribes"));
    })
    .await;
}

#[tokio::test]
async fn an_envelope_cannot_address_anything_else() {
    on_every_broker(async |rig| {
        let (victim, name) = (rig.queue("out"), &rig.site.name);
        let clients = [
            format!("x,{victim}"),
            format!("x,queue://{victim}"),
            format!("x::{victim}"),
            format!("{name}?a=b"),
            format!("{name}.dead"),
            format!("{name}."),
            ">".into(),
            "*".into(),
            "#".into(),
            "x".repeat(300),
        ];
        let mut anonymous = number(1);
        anonymous.envelope.pub_id = Some(String::new());
        let messages = clients
            .iter()
            .map(|client| number(1).with_errors_to(client));
        rig.send(messages.chain([anonymous])).await;
        rig.drain(rig.trigger(), refuse).await;
        assert_eq!(rig.waiting("in.dead").await, [1; 11]);
        assert_eq!(rig.warnings().matches("has no recipient").count(), 11);
        assert_eq!(rig.mq.browse(&victim, 1).await.unwrap(), []);
        assert_eq!(documents(&rig, name).await.len(), 0);
        assert_eq!(documents(&rig, &format!("{name}.dead")).await.len(), 0);
    })
    .await;
}

#[tokio::test]
async fn a_disabled_trigger_runs_nothing_and_produces_none_until_it_is_resumed() {
    on_every_broker(async |rig| {
        rig.send([number(1)]).await;
        let running = rig
            .start(rig.trigger().enabled(false).until_empty(), refuse)
            .await;
        assert_eq!(running.status(), Status::Suspended("it is disabled".into()));
        let mut consumer = rig.mq.consume(rig.queue("in")).await.unwrap();
        let untouched = consumer.receive().await.unwrap();
        assert!(!untouched.is_redelivered());
        assert_eq!(documents(&rig, &rig.site.name).await.len(), 0);
        drop((untouched, consumer));

        running.resume();
        running.wait().await.unwrap();
        assert_eq!(documents(&rig, &rig.site.name).await.len(), 1);
    })
    .await;
}
