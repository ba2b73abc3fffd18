//! The relay on the bare RabbitMQ and NATS clients, with a hand-written inbox and outbox. It has no
//! retries, no expiry of the inbox, and one forwarder that nobody would take over from.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt};
use handfast::sqlx::{self, Connection, PgConnection};

use super::{Tally, in_parallel};
use crate::Result;
use crate::job::Job;

pub const TABLES: &str = "create table inbox (id text primary key, at timestamptz default now());
    create table outbox (id bigint generated always as identity primary key, body text not null)";
const FORWARD_BATCH: i32 = 256;
const IDLE: Duration = Duration::from_millis(20);

enum Client {
    RabbitMq(lapin::Channel, Option<lapin::Consumer>),
    Nats(async_nats::Client),
}

struct Taken {
    id: String,
    body: String,
    receipt: Receipt,
}

enum Receipt {
    RabbitMq(lapin::Acker),
    Nats(async_nats::Subject),
}

pub async fn perform(job: &Job) -> Result<Vec<Duration>> {
    Ok(tokio::try_join!(in_parallel(job, work), forward(job))?.0)
}

async fn work(job: Job, mut tally: Tally) -> Result<Tally> {
    let mut connection = PgConnection::connect(&job.setup.database).await?;
    let mut client = Client::connect(&job.setup.broker).await?;
    while tally.has_work() {
        let taken = client.take(&job.from, job.setup.batch).await?;
        for batch in taken.chunks(job.setup.batch) {
            let (began_at, mut tx) = (Instant::now(), connection.begin().await?);
            let ids: Vec<_> = batch.iter().map(|it| &*it.id).collect();
            let enter = "insert into inbox select unnest($1) on conflict do nothing returning id";
            let new: Vec<String> = sqlx::query_scalar(enter)
                .bind(ids)
                .fetch_all(&mut *tx)
                .await?;
            let fresh = batch.iter().filter(|it| new.contains(&it.id));
            let bodies: Vec<_> = fresh.map(|it| &*it.body).collect();
            for insert in [
                "insert into relayed (body) select unnest($1)",
                "insert into outbox (body) select unnest($1)",
            ] {
                sqlx::query(insert).bind(&bodies).execute(&mut *tx).await?;
            }
            tx.commit().await?;
            try_join_all(batch.iter().map(|it| client.acknowledge(&it.receipt))).await?;
            tally.note(bodies.len(), began_at);
        }
    }
    client.close().await?;
    Ok(tally)
}

async fn forward(job: &Job) -> Result<()> {
    let mut connection = PgConnection::connect(&job.setup.database).await?;
    let (client, mut left) = (Client::connect(&job.setup.broker).await?, job.messages);
    while left > 0 {
        let due = sqlx::query_as("select id, body from outbox order by id limit $1");
        let due: Vec<(i64, String)> = due.bind(FORWARD_BATCH).fetch_all(&mut connection).await?;
        if due.is_empty() {
            tokio::time::sleep(IDLE).await;
            continue;
        }
        client.publish(&job.to, &due).await?;
        let ids: Vec<_> = due.iter().map(|(id, _)| *id).collect();
        let delete = sqlx::query("delete from outbox where id = any ($1)").bind(ids);
        delete.execute(&mut connection).await?;
        left -= due.len();
    }
    client.close().await
}

impl Client {
    async fn connect(url: &str) -> Result<Self> {
        let Some(rest) = url.strip_prefix("nats://") else {
            let connection = lapin::Connection::connect(url, Default::default()).await?;
            let channel = connection.create_channel().await?;
            channel.confirm_select(Default::default()).await?;
            return Ok(Self::RabbitMq(channel, None));
        };
        let (login, address) = rest.split_once('@').ok_or("no login in the URL")?;
        let (user, password) = login.split_once(':').ok_or("no password in the URL")?;
        let options =
            async_nats::ConnectOptions::with_user_and_password(user.into(), password.into());
        Ok(Self::Nats(options.connect(address).await?))
    }

    /// Takes as many messages ahead as a trigger does.
    async fn take(&mut self, queue: &str, batch: usize) -> Result<Vec<Taken>> {
        let (most, mut taken) = (batch.max(16), Vec::new());
        match self {
            Self::RabbitMq(channel, slot) => {
                let consumer = match slot {
                    Some(consumer) => consumer,
                    None => {
                        let prefetch = u16::try_from(most.max(3 * batch))?;
                        channel.basic_qos(prefetch, Default::default()).await?;
                        let (options, arguments) = Default::default();
                        let consume =
                            channel.basic_consume(queue.into(), "".into(), options, arguments);
                        slot.insert(consume.await?)
                    }
                };
                let mut next = tokio::time::timeout(IDLE, consumer.next()).await.ok();
                while let Some(Some(delivery)) = next {
                    let delivery = delivery?;
                    let id = delivery.properties.message_id().as_ref().ok_or("no id")?;
                    taken.push(Taken {
                        id: id.to_string(),
                        body: String::from_utf8(delivery.data)?,
                        receipt: Receipt::RabbitMq(delivery.acker),
                    });
                    next = (taken.len() < most)
                        .then(|| consumer.next().now_or_never())
                        .flatten();
                }
            }
            Self::Nats(client) => {
                let inbox = client.new_inbox();
                let mut replies = client.subscribe(inbox.clone()).await?.take(most);
                let pull = format!("$JS.API.CONSUMER.MSG.NEXT.{queue}.handfast:{queue}");
                let request = format!(r#"{{"batch":{most},"expires":{}}}"#, IDLE.as_nanos());
                client
                    .publish_with_reply(pull, inbox, request.into())
                    .await?;
                // The server may let a pull expire without a word.
                while let Ok(Some(message)) = tokio::time::timeout(5 * IDLE, replies.next()).await
                    && let (Some(subject), Some(headers)) = (message.reply, message.headers)
                {
                    taken.push(Taken {
                        id: headers.get("Nats-Msg-Id").ok_or("no id")?.to_string(),
                        body: String::from_utf8(message.payload.into())?,
                        receipt: Receipt::Nats(subject),
                    });
                }
            }
        }
        Ok(taken)
    }

    async fn acknowledge(&self, receipt: &Receipt) -> Result<()> {
        match (self, receipt) {
            (_, Receipt::RabbitMq(acker)) => drop(acker.ack(Default::default()).await?),
            (Self::Nats(client), Receipt::Nats(to)) => {
                client.publish(to.clone(), "+ACK".into()).await?
            }
            _ => return Err("the message came from another broker".into()),
        }
        Ok(())
    }

    /// Publishes them all, and then waits for the confirms.
    async fn publish(&self, queue: &str, messages: &[(i64, String)]) -> Result<()> {
        match self {
            Self::RabbitMq(channel, _) => {
                let mut confirms = Vec::new();
                for (id, body) in messages {
                    let properties = lapin::BasicProperties::default().with_delivery_mode(2);
                    let properties = properties.with_message_id(id.to_string().into());
                    let (options, body) = (Default::default(), body.as_bytes());
                    let publish =
                        channel.basic_publish("".into(), queue.into(), options, body, properties);
                    confirms.push(publish.await?);
                }
                try_join_all(confirms).await?;
            }
            Self::Nats(client) => {
                let requests = messages.iter().map(|(id, body)| {
                    let mut headers = async_nats::HeaderMap::new();
                    headers.insert("Nats-Msg-Id", id.to_string());
                    client.request_with_headers(queue.to_owned(), headers, body.clone().into())
                });
                try_join_all(requests).await?;
            }
        }
        Ok(())
    }

    /// Makes sure that the last acknowledgements arrive.
    async fn close(self) -> Result<()> {
        match self {
            Self::RabbitMq(channel, _consumer) => channel.close(200, "done".into()).await?,
            Self::Nats(client) => client.flush().await?,
        }
        Ok(())
    }
}
