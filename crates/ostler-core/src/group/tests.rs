use super::*;
use crate::run::{Caps, Landing, Order};

fn group(kind: Kind, members: Vec<Member>) -> Group {
    let (id, title, repo, base_branch) = Default::default();
    Group {
        id,
        created_at: 0,
        title,
        repo,
        base_branch,
        budget: MicroUsd(1_000_000),
        land: false,
        pr: false,
        kind,
        members,
        stop: None,
    }
}

fn started(member: &Member, cap: MicroUsd) -> Run {
    let place = Membership { group: String::new(), member: member.name.clone(), holds: Vec::new() };
    Run::new(
        Order { id: member.name.clone(), group: Some(place), ..Order::default() },
        Caps { usd: cap, ..Caps::default() },
    )
}

/// Runs spend and end at random. The group must settle, within its budget, having kept its own rules.
#[test]
fn whatever_its_runs_do_a_group_keeps_its_budget_and_its_rules() {
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let pick = random.choice([Pick::FirstGreen, Pick::BestScore, Pick::Cheapest]).unwrap();
        let score_command = (pick == Pick::BestScore).then(String::new);
        let kind = match seed % 2 {
            0 => Kind::Swarm(Swarm { is_approved: true }),
            _ => Kind::Bakeoff(Bakeoff { pick, score_command, quick: random.bool(), winner: None, is_delivered: true }),
        };
        let member = |number: usize| Member {
            name: number.to_string(),
            cap: MicroUsd(random.u64(100_000..=1_000_000)),
            after: (0..number).filter(|_| random.u8(..4) == 0).map(|earlier| earlier.to_string()).collect(),
            ..Member::default()
        };
        let (mut group, mut runs) = (group(kind, (0..6).map(member).collect()), Vec::<Run>::new());
        for step in 0.. {
            assert!(step < 1000, "seed {seed} never settles");
            let field = Field { group: &group, runs: &runs };
            assert!(field.spend().cost <= group.budget, "seed {seed}");
            if field.progress().0 != Progress::Working {
                break;
            }
            let at = |id: &str| runs.iter().position(|run| run.order.id == id).unwrap();
            match (field.next().filter(|_| random.bool()), &mut group.kind) {
                (Some(Action::Start { member, cap, oracle }), kind) => {
                    let member = &group.members[member];
                    match kind {
                        Kind::Swarm(_) => assert!(member.after.iter().all(|id| runs[at(id)].landed().is_some())),
                        Kind::Bakeoff(it) => {
                            assert_eq!(oracle.is_some(), !it.quick && runs.iter().any(|run| run.oracle_frozen))
                        }
                    }
                    runs.push(started(member, cap));
                }
                (Some(Action::Raise { run, cap }), _) => {
                    let run = at(&run);
                    (runs[run].caps.usd, runs[run].phase, runs[run].reason) = (cap, Phase::Building, None);
                }
                (Some(Action::Score { member, run }), _) => {
                    group.members[member].score = Some((run, Score::Measured(random.f64())))
                }
                (Some(Action::Crown { run }), Kind::Bakeoff(bakeoff)) => {
                    assert_eq!(runs[at(&run)].phase, Phase::Done, "seed {seed}");
                    bakeoff.winner = Some(run);
                }
                (Some(Action::Retire { run, .. }), _) => {
                    let run = at(&run);
                    runs[run].phase = Phase::Failed;
                }
                (Some(action), _) => panic!("{action:?} was not asked for"),
                (None, kind) => {
                    let Some(run) = random.choice(Vec::from_iter(runs.iter_mut().filter(|run| !run.is_settled())))
                    else {
                        continue;
                    };
                    run.spend.cost = run.spend.cost.plus(MicroUsd(random.u64(..=run.caps_left().usd.0)));
                    match random.u8(..6) {
                        0 => run.phase = Phase::Failed,
                        1 if run.oracle_frozen => (run.phase, run.reason) = (Phase::NeedsHuman, Some(Reason::UsdCap)),
                        _ if !run.oracle_frozen => run.oracle_frozen = true,
                        _ if matches!(kind, Kind::Swarm(_)) => {
                            (run.phase, run.landing) = (Phase::Done, Landing::Landed("".into()))
                        }
                        _ => run.phase = Phase::Done,
                    }
                }
            }
        }
        if let Kind::Bakeoff(bakeoff) = &group.kind {
            assert_eq!(bakeoff.winner.is_some(), runs.iter().any(|run| run.phase == Phase::Done), "seed {seed}");
        }
    }
}

#[test]
fn an_unknown_cost_is_not_the_cheapest() {
    let members = Vec::from(["a", "b"].map(|name| Member { name: name.into(), ..Member::default() }));
    let mut runs =
        Vec::from_iter(members.iter().map(|member| Run { phase: Phase::Done, ..started(member, MicroUsd(9)) }));
    (runs[0].spend.unpriced_tokens, runs[1].spend.cost) = (1, MicroUsd(9));
    let bakeoff = Bakeoff { pick: Pick::Cheapest, score_command: None, quick: true, winner: None, is_delivered: false };
    let next = Field { group: &group(Kind::Bakeoff(bakeoff), members), runs: &runs }.next();
    assert_eq!(next, Some(Action::Crown { run: "b".into() }));
}
