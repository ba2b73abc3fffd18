//! Handfast against its peers, taking turns on the same servers.

mod arena;
mod matches;

use std::collections::HashMap;

pub use self::matches::cases;

use self::arena::Arena;
use self::matches::{Case, Entrant};
use crate::stage::Run;
use crate::summary::{HEADINGS, Spread, cells, print_headings, rate};
use crate::{Result, Settings};

/// Our rate over the peer's, round by round.
pub struct Ratio {
    pub case: String,
    pub ours: String,
    pub peer: String,
    pub spread: Spread,
}

pub async fn run(settings: &Settings) -> Result<Vec<Ratio>> {
    let (mut wanted, mut ratios) = (cases(), Vec::new());
    wanted.retain(|case| settings.wants(&case.name));
    for cases in wanted.chunk_by(|one, next| one.venue == next.venue) {
        let mut arena = Arena::start(cases[0].venue, settings.warm_up).await?;
        for case in cases {
            let matches = case.matches(settings.every_mix);
            let runs = take_turns(settings, &mut arena, case, &matches).await?;
            let compared = matches
                .iter()
                .filter_map(|(ours, peers)| compare(case, *ours, peers, &runs));
            ratios.extend(compared);
        }
    }
    if !ratios.is_empty() {
        print_headings("Case | Handfast | Against | Ratio");
    }
    for it in &ratios {
        println!(
            "| {} | {} | {} | {:.2} |",
            it.case, it.ours, it.peer, it.spread
        );
    }
    Ok(ratios)
}

async fn take_turns(
    settings: &Settings,
    arena: &mut Arena,
    case: &Case,
    matches: &[(Entrant, Vec<Entrant>)],
) -> Result<HashMap<Entrant, Vec<Run>>> {
    let mut field: Vec<(Entrant, usize)> = Vec::new();
    for &entrant in matches
        .iter()
        .flat_map(|(ours, peers)| std::iter::once(ours).chain(peers))
    {
        let is_wanted = settings.only.is_empty() || settings.only.contains(&entrant.name());
        if is_wanted && field.iter().all(|(known, _)| *known != entrant) {
            let setup = arena.setup(case, entrant);
            let (stage, contender) = arena.contender(entrant).await?;
            field.push((
                entrant,
                stage.size_run(contender, &setup, settings.seconds).await?,
            ));
        }
    }
    let mut runs = HashMap::<_, Vec<_>>::new();
    for round in 1..=settings.rounds {
        eprintln!("{}: round {round} of {}", case.name, settings.rounds);
        for &(entrant, messages) in &field {
            let setup = arena.setup(case, entrant);
            let (stage, contender) = arena.contender(entrant).await?;
            runs.entry(entrant)
                .or_default()
                .push(stage.run(contender, &setup, messages).await?);
        }
        // So that nobody always runs in the wake of the same rival.
        field.reverse();
    }
    field.sort_by_key(|(entrant, _)| (!entrant.is_ours(), entrant.name()));
    print_headings(&format!("{} | {HEADINGS}", case.name));
    for (entrant, _) in &field {
        println!("| {} | {} |", entrant.name(), cells(&runs[entrant]));
    }
    Ok(runs)
}

fn compare(
    case: &Case,
    ours: Entrant,
    peers: &[Entrant],
    runs: &HashMap<Entrant, Vec<Run>>,
) -> Option<Ratio> {
    let peers = peers.iter().filter_map(|peer| runs.get_key_value(peer));
    let (best, theirs) =
        peers.max_by(|(_, a), (_, b)| rate(a).median.total_cmp(&rate(b).median))?;
    let rounds = runs.get(&ours)?.iter().zip(theirs);
    Some(Ratio {
        case: case.name.clone(),
        ours: ours.name(),
        peer: best.name(),
        spread: Spread::of(rounds.map(|(ours, peer)| ours.rate / peer.rate)),
    })
}
