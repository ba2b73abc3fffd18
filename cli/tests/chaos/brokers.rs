//! Nothing is lost or duplicated, on any broker.

use handfast_chaos::campaign::{BrokerKind, Campaign, DatabaseKind};
use handfast_chaos::servers::Product;

use crate::{campaign, mysql_under_test, run};

async fn passes(campaign: Campaign) {
    let report = run(campaign.clone()).await;
    assert!(report.is_clean());
    assert!(report.findings.messages >= campaign.messages);
    assert!(report.fault_count() >= campaign.faults);
    assert!(report.findings.outcomes > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_built_in_broker() {
    passes(campaign(
        "built-in",
        BrokerKind::Postgres,
        DatabaseKind::Postgres,
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: `./dev test --all` runs it"]
async fn activemq() {
    for product in Product::covered() {
        let campaign = match product {
            Product::Classic => campaign("classic", BrokerKind::Activemq, mysql_under_test()),
            Product::Artemis => campaign("artemis", BrokerKind::Artemis, DatabaseKind::Log),
        };
        passes(Campaign {
            seed: 2,
            ..campaign
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: `./dev test --all` runs it"]
async fn rabbitmq() {
    passes(campaign(
        "rabbitmq",
        BrokerKind::Rabbitmq,
        DatabaseKind::Log,
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nats() {
    passes(campaign("nats", BrokerKind::Nats, DatabaseKind::Postgres)).await;
}
