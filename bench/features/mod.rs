//! Everything else, once each: through the library and the command, at a usual size and at ten
//! times that. Every time includes starting and stopping.

mod chores;
mod relays;
mod site;

use handfast::Message;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use self::site::Servers;
use crate::summary::print_headings;
use crate::{Result, Settings};

const SCALES: [usize; 2] = [1, 10];

pub fn case_names() -> impl Iterator<Item = String> {
    let relays = relays::FEATURES.iter().map(|feature| feature.name);
    relays
        .chain(chores::CHORES.map(|(name, ..)| name))
        .map(|name| format!("features/{name}"))
}

pub async fn run(settings: &Settings) -> Result<()> {
    let wants = |name: &str| settings.wants(&format!("features/{name}"));
    if !case_names().any(|case| settings.wants(&case)) {
        return Ok(());
    }
    let servers = Servers::start().await?;
    print_headings("Feature | Usual size | Library | Ten times | Command | Ten times");
    for feature in relays::FEATURES
        .iter()
        .filter(|feature| wants(feature.name))
    {
        let mut cells = String::new();
        for uses_command in [false, true] {
            for scale in SCALES {
                cells += &match feature.rate(&servers, scale, uses_command).await? {
                    Some(rate) => format!(" {rate:.0}/s |"),
                    None => " – |".into(),
                };
            }
        }
        println!("| {} | {} |{cells}", feature.name, feature.usual);
    }
    for (name, usual, chore) in chores::CHORES.into_iter().filter(|(name, ..)| wants(name)) {
        let mut cells = String::new();
        for uses_command in [false, true] {
            for scale in SCALES {
                cells += &format!(
                    " {} |",
                    chore.time(&servers, usual * scale, uses_command).await?
                );
            }
        }
        println!("| {name} | {usual} |{cells}");
    }
    Ok(())
}

/// JSON of uneven size, about 500 bytes on average, with quotes and other scripts in it.
fn order(number: usize) -> Message {
    const WORDS: [&str; 6] = [
        "invoice",
        "O'Brien",
        "数量",
        "a \"quote\"",
        "café",
        r"C:\orders",
    ];
    let mut random = Xoshiro256PlusPlus::seed_from_u64(number as u64);
    let length = random.random_range(1..80);
    let words: Vec<_> = (0..length)
        .filter_map(|_| WORDS.choose(&mut random))
        .collect();
    Message::text(serde_json::json!({ "order": number, "words": words }).to_string())
}
