//! Short chaos campaigns: a clean one on each broker, and broken ones that the checker must fail.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod brokers;
mod command;
mod planted;

use std::path::Path;
use std::time::Duration;

use handfast_chaos::campaign::{BrokerKind, Campaign, DatabaseKind, Mode, Report};
use handfast_chaos::servers::Flavor;
use tokio::sync::RwLock;

const PROGRAM: &str = env!("CARGO_BIN_EXE_handfast");

/// RabbitMQ boots on one thread, and beside other campaigns that can take it minutes.
static MACHINE: RwLock<()> = RwLock::const_new(());

/// It ends by counts, so that a slow machine makes it longer rather than emptier.
fn campaign(name: &str, broker: BrokerKind, database: DatabaseKind) -> Campaign {
    Campaign {
        program: PROGRAM.into(),
        folder: Path::new(env!("CARGO_TARGET_TMPDIR"))
            .join("chaos")
            .join(name),
        keeps_evidence: false,
        broker,
        database,
        mode: Mode::Xa,
        bug: None,
        seed: 1,
        duration: Duration::ZERO,
        messages: 2000,
        faults: 20,
    }
}

async fn run(campaign: Campaign) -> Report {
    let _turn = match campaign.broker {
        BrokerKind::Rabbitmq => (None, Some(MACHINE.write().await)),
        _ => (Some(MACHINE.read().await), None),
    };
    let report = campaign
        .run()
        .await
        .unwrap_or_else(|error| panic!("{error}"));
    println!("{report}");
    report
}

fn mysql_under_test() -> DatabaseKind {
    match Flavor::under_test() {
        Flavor::MariaDb => DatabaseKind::Mariadb,
        Flavor::MySql => DatabaseKind::Mysql,
    }
}
