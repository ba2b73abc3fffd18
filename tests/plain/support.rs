//! A service on one broker, and another program that uses the broker's own client.

use std::time::Duration;

use handfast::{
    Broker, Consumer, Coordinator, DeadLetter, Delivery, Destination, Error, Fault, Message,
    Postgres, Received, Transaction, Trigger, sqlx,
};
use handfast_chaos::PATIENCE;
use handfast_chaos::servers::{self, Nats, RabbitMq};
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value as Json, json};

pub const OUTBOX: &str = "handfast.mq.outbox";

#[derive(Clone)]
pub struct Service {
    pub coordinator: Coordinator,
    pub db: Postgres,
    pub mq: Broker,
    pub log: String,
    pub url: String,
    pub queue: String,
}

pub async fn rabbitmq() -> String {
    RabbitMq::shared().await.unwrap().url()
}

pub async fn nats() -> String {
    Nats::shared().await.unwrap().url()
}

pub async fn on(url: String, test: impl AsyncFn(Service)) {
    let server = servers::Postgres::shared().await.unwrap();
    let service = Service::new(&server.fresh_database().await.unwrap(), &url).await;
    let finished = tokio::time::timeout(2 * PATIENCE, test(service.clone())).await;
    finished.unwrap_or_else(|_| panic!("{} hangs", service.queue));
    service.stop().await;
}

pub async fn on_both(test: impl AsyncFn(Service)) {
    tokio::join!(async { on(rabbitmq().await, &test).await }, async {
        on(nats().await, &test).await
    });
}

pub fn texts(range: std::ops::Range<i32>) -> Vec<String> {
    range.map(|n| n.to_string()).collect()
}

pub fn text_of(message: &Message) -> String {
    message.body.as_text().unwrap().to_owned()
}

pub async fn store(tx: &Transaction, service: Service, it: Received) -> Result<(), Fault> {
    Ok(service.insert(tx, it.message()).await?)
}

impl Service {
    pub async fn new(log: &str, url: &str) -> Self {
        let _ = tracing_subscriber::fmt()
            .with_env_filter("warn")
            .with_test_writer()
            .try_init();
        let (scheme, _) = url.split_once(':').unwrap();
        let service = Self::start(log, url, format!("{scheme}.{:x}", rand::random::<u32>())).await;
        let table = sqlx::raw_sql("create table t (position serial, body text)");
        table.execute(service.db.pool()).await.unwrap();
        service
    }

    async fn start(log: &str, url: &str, queue: String) -> Self {
        let (db, mq) = (
            Postgres::open("db", log).unwrap(),
            Broker::open("mq", url).unwrap(),
        );
        let builder = Coordinator::builder("shop", log)
            .register(&mq)
            .register(&db);
        Self {
            coordinator: builder.start().await.unwrap(),
            db,
            mq,
            log: log.to_owned(),
            url: url.to_owned(),
            queue,
        }
    }

    /// Another process, which reaches the broker at `url`.
    pub async fn replica(&self, url: &str) -> Self {
        Self::start(&self.log, url, self.queue.clone()).await
    }

    pub async fn stop(&self) {
        self.coordinator.shutdown(Duration::from_secs(5)).await;
        self.mq.close().await;
    }

    pub fn is_nats(&self) -> bool {
        self.url.starts_with("nats")
    }

    pub fn trigger(&self) -> Trigger<Self> {
        Trigger::new("store")
            .from(&self.mq, &self.queue)
            .state(self.clone())
    }

    pub async fn send(
        &self,
        to: impl Into<Destination>,
        messages: impl IntoIterator<Item = Message>,
    ) {
        let (tx, to) = (self.coordinator.begin().unwrap(), to.into());
        for message in messages {
            let session = tx.enlist(&self.mq).await.unwrap();
            session.send(&to, message).await.unwrap();
        }
        tx.commit().await.unwrap();
    }

    pub async fn send_texts(&self, range: std::ops::Range<i32>) {
        self.send(&self.queue, texts(range).into_iter().map(Message::text))
            .await;
    }

    pub async fn consumer(&self) -> Consumer {
        self.mq.consume(&self.queue).await.unwrap()
    }

    pub async fn insert(
        &self,
        tx: &Transaction,
        message: &Message,
    ) -> Result<(), handfast::BoxError> {
        let insert = sqlx::query("insert into t (body) values ($1)").bind(text_of(message));
        insert.execute(&mut *tx.enlist(&self.db).await?).await?;
        Ok(())
    }

    /// Stores a delivery and acknowledges it, with the database's guard alive meanwhile.
    pub async fn take(&self, delivery: &Delivery) -> Result<(), Error> {
        let work = self.coordinator.run(async |tx| {
            self.insert(tx, delivery).await?;
            let _guard = tx.enlist(&self.db).await?;
            Ok(tx.enlist(&self.mq).await?.acknowledge(delivery).await?)
        });
        work.await
    }

    /// Takes whatever is in the queue, and returns the table.
    pub async fn drain(&self) -> Vec<String> {
        let running = self
            .trigger()
            .batch(16)
            .until_empty()
            .start(&self.coordinator, store);
        running.await.unwrap().wait().await.unwrap();
        self.rows().await
    }

    pub async fn rows(&self) -> Vec<String> {
        let rows = sqlx::query_scalar("select body from t order by position");
        rows.fetch_all(self.db.pool()).await.unwrap()
    }

    pub async fn waiting(&self, queue: &str) -> Vec<String> {
        let messages = self.mq.browse(queue, 10_000).await.unwrap();
        messages.iter().map(text_of).collect()
    }

    /// Each dead letter of a queue, as its body and its fault's type.
    pub async fn dead(&self, queue: &str) -> Vec<String> {
        self.mq.flush().await.unwrap();
        let messages = self.mq.browse(&format!("{queue}.dead"), 100).await.unwrap();
        let letters = messages.into_iter().map(DeadLetter::read);
        let describe =
            |it: DeadLetter| format!("{:.8} {}", text_of(&it.message), it.fault_type.unwrap());
        letters.map(describe).collect()
    }

    pub async fn amqp(&self) -> lapin::Channel {
        let connection = lapin::Connection::connect(&self.url, Default::default());
        let channel = connection.await.unwrap().create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        channel
    }

    pub async fn declare_queue(&self, arguments: &[(&str, AMQPValue)]) {
        let mut table = FieldTable::default();
        for (name, value) in arguments {
            table.insert((*name).into(), value.clone());
        }
        let options = QueueDeclareOptions {
            durable: true,
            ..Default::default()
        };
        let channel = self.amqp().await;
        let declared = channel.queue_declare(self.queue.as_str().into(), options, table);
        declared.await.unwrap();
    }

    pub async fn nats(&self) -> async_nats::Client {
        let (login, address) = self.url["nats://".len()..].split_once('@').unwrap();
        let (user, password) = login.split_once(':').unwrap();
        let options =
            async_nats::ConnectOptions::with_user_and_password(user.into(), password.into());
        options
            .request_timeout(Some(PATIENCE))
            .connect(address)
            .await
            .unwrap()
    }

    /// A stream, of another name than Handfast would choose, for the queue and those under it.
    pub async fn create_stream(&self, mut config: Json) {
        let name = self.queue.replace('.', "_");
        config["name"] = json!(name);
        config["subjects"] = json!([self.queue, format!("{}.>", self.queue)]);
        self.ask_nats(&format!("STREAM.CREATE.{name}"), config)
            .await;
    }

    pub async fn ask_nats(&self, call: &str, request: Json) -> Json {
        let (client, request) = (self.nats().await, request.to_string().into());
        let reply = client
            .request(format!("$JS.API.{call}"), request)
            .await
            .unwrap();
        let reply: Json = serde_json::from_slice(&reply.payload).unwrap();
        assert!(reply["error"].is_null(), "{reply}");
        reply
    }

    /// Publishes to the queue as another program would, until the broker has stored the message.
    pub async fn publish(&self, id: Option<&str>, body: &str) {
        drop(self.consumer().await);
        if !self.is_nats() {
            let mut properties = lapin::BasicProperties::default();
            if let Some(id) = id {
                properties = properties.with_message_id(id.into());
            }
            let (channel, queue) = (self.amqp().await, self.queue.as_str().into());
            let confirm = channel.basic_publish(
                "".into(),
                queue,
                Default::default(),
                body.as_bytes(),
                properties,
            );
            assert!(confirm.await.unwrap().await.unwrap().is_ack());
            return;
        }
        let (client, mut headers) = (self.nats().await, async_nats::HeaderMap::new());
        headers.insert("origin", "elsewhere");
        id.inspect(|id| headers.insert("Nats-Msg-Id", *id));
        handfast_chaos::eventually("the duplicate window to pass", async || {
            let (queue, body) = (self.queue.clone(), body.to_owned().into());
            let reply = client
                .request_with_headers(queue, headers.clone(), body)
                .await
                .unwrap();
            let reply: Json = serde_json::from_slice(&reply.payload).unwrap();
            reply["duplicate"] != true
        })
        .await;
    }

    /// Puts two copies of one message in the queue.
    pub async fn publish_twice(&self, body: &str) {
        if self.is_nats() {
            self.create_stream(json!({ "duplicate_window": 100_000_000 }))
                .await;
        }
        self.publish(Some("twice"), body).await;
        self.publish(Some("twice"), body).await;
    }
}
