//! The public operations. The HTTP API, its description, the MCP server and the cockpit all come from this table.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use ostler_core::attention::Watch;
use ostler_core::governed::{Stage, Waiver};
use ostler_core::group::{Lane, Pick};
use ostler_core::money::MicroUsd;
use ostler_core::run::{CapChanges, Tier};
use ostler_core::supervisor::Command;
use ostler_engine::attention::{InboxItem, items_of};
use ostler_engine::record::Extent;
use ostler_engine::{
    AgentRequest, Artifact, ArtifactPage, BakeoffRequest, Caller, CheckRequest, CommandRequest, CostReport, Cursor,
    DryRun, Engine, Exported, Filter, GovernedRequest, GroupCommand, GroupView, Marking, OwnWorkspace, Problem,
    ProposeRequest, Result, ReviseRequest, RunRequest, RunView, SwarmRequest, SwarmSource, TestFiles, UndoRequest,
    Undone,
};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde_json::{Value, json};

const ROWS_MAX: u32 = 500;
/// Less than clients wait for an answer.
const WAIT: std::time::Duration = std::time::Duration::from_secs(45);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Reads,
    Acts,
    /// Not for an agent's credential.
    Decides,
}

pub struct Operation {
    pub name: &'static str,
    pub about: &'static str,
    pub access: Access,
    pub input: fn(&mut SchemaGenerator) -> Schema,
    pub output: fn(&mut SchemaGenerator) -> Schema,
    call: fn(Arc<Engine>, Caller, Value) -> BoxFuture<'static, Result<Value>>,
}

macro_rules! operations {
    ($engine:ident, $caller:ident; $(
        #[doc = $about:literal]
        $access:ident $name:ident($($(#[$note:meta])* $field:ident: $type:ty),* $(,)?) -> $output:ty $body:block
    )*) => {
        pub const OPERATIONS: &[Operation] = &[$({
            #[derive(Deserialize, JsonSchema)]
            #[serde(deny_unknown_fields)]
            struct Input { $($(#[$note])* $field: $type),* }
            Operation {
                name: stringify!($name),
                about: $about.trim_ascii(),
                access: Access::$access,
                input: Input::json_schema,
                output: SchemaGenerator::subschema_for::<$output>,
                call: |$engine, $caller, input| Box::pin(async move {
                    let Input { $($field),* } = serde_json::from_value(input).map_err(Problem::usage)?;
                    let _ = &$caller;
                    let output: $output = $body;
                    Ok(json!(output))
                }),
            }
        }),*];
    };
}

operations! { engine, caller;
    /// Have an agent do a task in a sandbox. It returns at once; follow it with wait_for_run.
    Acts start_run(
        task: String,
        /// claude, codex, opencode, gemini, or a name from the user's configuration
        agent: Option<String>,
        /// A shell command to use as the agent
        agent_command: Option<String>,
        model: Option<String>,
        /// Where a person is asked: never, for the tests, for the tests and the result, or for a plan and the result
        tier: Option<Tier>,
        /// Skip the writing of tests and the review. The checks still run
        #[serde(default)] quick: bool,
        /// The cap in dollars, such as "2.50". An agent cannot raise it above the user's own
        cap: Option<String>,
        base: Option<String>,
        /// At the governed tier: a plan in TOML, in place of an agent's
        plan: Option<String>,
        /// At the governed tier: NAME or NAME:MODEL
        reviewer: Option<String>,
        /// Land it once it is verified, if policy allows
        #[serde(default)] land: bool,
        /// A repeated request with the same id starts no second run
        request_id: Option<String>,
    ) -> RunView {
        let (agent, caps) = (AgentRequest { name: agent, command: agent_command, model, effort: None }, capped(cap)?);
        let (plan, reviewer) = (plan.map(|text| ("the plan".into(), text)), reviewer.as_deref().map(AgentRequest::named));
        let (tier, governed) = (tier.unwrap_or_default(), GovernedRequest { plan, reviewer, ..Default::default() });
        let id = request_id;
        engine.submit(RunRequest { caller, id, task, agent, tier, quick, caps, base, land, governed, ..Default::default() }).await?
    }

    /// List this repository's runs, newest first.
    Reads list_runs(limit: Option<u32>) -> Vec<RunView> { engine.list(Some(&caller), rows(limit)).await? }
    /// Show where a run stands, and its verdict.
    Reads show_run(run: String) -> RunView { engine.show(&engine.resolve(Some(&run), &caller).await?)? }
    /// Wait up to 45 seconds for a run to end or pause. Call it again while `settled` is false.
    Reads wait_for_run(run: String) -> RunView { settled(&engine, &engine.resolve(Some(&run), &caller).await?).await? }
    /// Read a run's work so far as a patch.
    Reads read_diff(run: String) -> String {
        String::from_utf8_lossy(&engine.diff(&engine.resolve(Some(&run), &caller).await?, false).await?).into()
    }
    /// Read the task that a run was given.
    Reads read_intent(run: String) -> String { engine.task(&engine.resolve(Some(&run), &caller).await?)? }
    /// Tell a running or paused run's agent something.
    Acts steer_run(run: String, message: String) -> RunView { obey(&engine, &run, caller, Command::Steer { message }).await? }
    /// Stop a run, and keep its work.
    Acts halt_run(run: String) -> RunView { obey(&engine, &run, caller, Command::Halt).await? }
    /// Carry on with a paused run, within its caps.
    Acts resume_run(run: String) -> RunView { obey(&engine, &run, caller, Command::resume(Default::default())).await? }
    /// Send a verified change back to its agent with a note, as a linked run.
    Acts revise_run(run: String, note: String) -> RunView {
        let id = engine.resolve(Some(&run), &caller).await?;
        engine.revise(&id, ReviseRequest { caller, note: Some(note), caps: Default::default() }).await?
    }
    /// Give one task to several agents, under one budget. It returns at once; follow it with wait_for_group.
    Acts start_bakeoff(
        task: String,
        /// Each is NAME or NAME:MODEL
        #[serde(default)] agents: Vec<String>,
        /// Shell commands to use as agents
        #[serde(default)] agent_commands: Vec<String>,
        /// How many candidates each agent gives
        copies: Option<u8>,
        pick: Option<Pick>,
        /// Run on each verified candidate. Its last line is a number, and higher is better
        score_command: Option<String>,
        #[serde(default)] quick: bool,
        /// The dollars for all candidates together, such as "2.50"
        cap: Option<String>,
        base: Option<String>,
        /// Land the winner, if policy allows
        #[serde(default)] land: bool,
        request_id: Option<String>,
    ) -> GroupView {
        let scripts = agent_commands.into_iter().map(|script| AgentRequest { command: Some(script), ..Default::default() });
        let agents = agents.iter().map(|name| AgentRequest::named(name)).chain(scripts).collect();
        let run = RunRequest { caller, id: request_id, task, quick, caps: capped(cap)?, base, land, ..Default::default() };
        engine.start_bakeoff(BakeoffRequest { run, agents, copies: copies.unwrap_or(1).into(), pick, score: score_command }).await?
    }

    /// Do tasks with dependencies, under one budget. It returns at once; follow it with wait_for_group.
    Acts start_swarm(
        title: String,
        lanes: Vec<Lane>,
        /// For lanes that name none
        agent: Option<String>,
        agent_command: Option<String>,
        #[serde(default)] quick: bool,
        /// The dollars for all lanes together
        cap: Option<String>,
        base: Option<String>,
        /// Land the whole once every lane is done, if policy allows
        #[serde(default)] land: bool,
        request_id: Option<String>,
    ) -> GroupView {
        let agent = AgentRequest { name: agent, command: agent_command, ..Default::default() };
        let run = RunRequest { caller, id: request_id, agent, quick, caps: capped(cap)?, base, land, ..Default::default() };
        engine.start_swarm(SwarmRequest { run, lane_cap: None, name: title, source: SwarmSource::Lanes(lanes) }).await?
    }

    /// Show a bake-off's comparison, or a swarm's lanes.
    Reads show_group(group: String) -> GroupView {
        engine.show_group(&group_id(&engine, &group, &caller).await?).await?
    }

    /// Wait up to 45 seconds for a bake-off or a swarm to end or pause. Call it again while `settled` is false.
    Reads wait_for_group(group: String) -> GroupView {
        engine.await_group(&group_id(&engine, &group, &caller).await?, WAIT).await?
    }

    /// Read a swarm's lanes, as a swarm file.
    Reads read_lanes(group: String) -> String {
        engine.lanes_text(&group_id(&engine, &group, &caller).await?)?
    }

    /// Stop all the runs of a bake-off or a swarm, and keep their work.
    Acts halt_group(group: String) -> GroupView {
        direct(&engine, &group, caller, GroupCommand::Halt).await?
    }

    /// Land a bake-off's winner, or what a swarm's lanes have done, if policy allows.
    Acts land_group(group: String) -> GroupView {
        direct(&engine, &group, caller, GroupCommand::Land).await?
    }

    /// Put a signed label on a run.
    Acts label_run(run: String, name: String, value: Option<String>) -> RunView {
        engine.mark(&engine.resolve(Some(&run), &caller).await?, &name, Marking::Label(value.unwrap_or_default()), &caller).await?
    }

    /// Put a signed number on a run: `value`, or the last line of `command`, run in a sandbox on its work.
    Acts evaluate_run(run: String, name: String, value: Option<f64>, command: Option<String>) -> RunView {
        let marking = value.map(Marking::Value).xor(command.map(Marking::Command));
        let marking = marking.ok_or_else(|| Problem::usage("give either a value or a command"))?;
        engine.mark(&engine.resolve(Some(&run), &caller).await?, &name, marking, &caller).await?
    }

    /// List what a run has on record, such as its plan, verdict and history.
    Reads list_artifacts(run: String) -> Vec<Artifact> {
        engine.artifacts(&engine.resolve(Some(&run), &caller).await?)?
    }

    /// Read up to 8 KiB of an artifact, by its id.
    Reads read_artifact(run: String, artifact: String, #[serde(default)] offset: usize) -> ArtifactPage {
        engine.artifact(&engine.resolve(Some(&run), &caller).await?, &artifact, offset)?
    }

    /// Make a git worktree on a new branch, to work in before open_proposal. It is no sandbox.
    Acts open_workspace(base: Option<String>) -> OwnWorkspace { engine.open_workspace(base, &caller).await? }
    /// Have a branch verified, so that it can land. A proposal is a run with no agent.
    Acts open_proposal(revision: String, base: Option<String>, #[serde(default)] land: bool) -> RunView {
        let change = CheckRequest { caller, revision: Some(revision), base, check: None, holdout: None, scope: Vec::new(), no_sandbox: false };
        engine.propose(ProposeRequest { id: None, change, land, pr: None }).await?
    }
    /// Put an opinion of a change on its record. It never counts as a person's approval.
    Acts review_proposal(run: String, approves: bool, note: String) -> RunView {
        engine.opine(&engine.resolve(Some(&run), &caller).await?, approves, &note, &caller)?
    }
    /// Say whether a change would land, and list each unmet requirement with its remedy.
    Reads check_landing(run: String) -> DryRun { engine.dry_run(&engine.resolve(Some(&run), &caller).await?, caller).await? }
    /// Land a verified change through policy and the queue. A refusal lists each unmet requirement.
    Acts land(run: String) -> RunView {
        let run = settled(&engine, &obey(&engine, &run, caller, Command::Land).await?.id).await?;
        if run.unmet.is_empty() { run } else { return Err(Problem { unmet: run.unmet, ..Problem::refused(format!("run {} has not landed", run.id)) }) }
    }
    /// Wind a landed run or commit back, or else propose its revert. Nothing is undone until `undone` is true.
    Acts undo(revision: String, /** Land the revert, if policy allows */ #[serde(default)] land: bool) -> Undone {
        engine.undo(UndoRequest { caller: beside(&engine, &revision, caller), revision, land, subject: None }).await?
    }
    /// Show what a commit or a run was for, what made it and what checked it, as `ostler evidence --json` does.
    Reads read_evidence(revision: String) -> Value {
        json!(engine.archive()?.evidence(&revision, &beside(&engine, &revision, caller)).await?)
    }
    /// Check that nothing in the record of a run, session or commit was edited or is missing, as `ostler verify --json` does.
    Reads verify_record(target: String) -> Value { json!(engine.archive()?.verify(Some(&target), None, Extent::Whole, &caller).await?) }
    /// Go from a line of code to its task, run, verdict and tool calls, as `ostler why --json` does.
    Reads explain_line(file: String, line: u32) -> Value { json!(engine.archive()?.why(&file, line, &caller).await?) }
    /// Read the operation log, newest first, as `ostler ops --json` does.
    Reads read_history(
        run: Option<String>,
        actor: Option<String>,
        verb: Option<String>,
        path: Option<String>,
        /// The next page: only operations with a lower `seq`
        before: Option<u64>,
        limit: Option<u32>,
    ) -> Vec<Value> {
        let filter = Filter { run, actor, verb, path, before, limit: rows(limit), ..Filter::default() };
        engine.archive()?.operations(&filter)?.iter().map(|operation| json!(operation)).collect()
    }
    /// Report spend by day, agent, model and repository.
    Reads read_spend(days: Option<u32>) -> CostReport { engine.cost(&caller, days.unwrap_or(30)).await? }
    /// List runs and sessions with their states, the most pressing first.
    Reads read_board(limit: Option<u32>) -> Vec<Watch> { engine.board(rows(limit))? }
    /// List what needs a person.
    Reads read_inbox() -> Vec<InboxItem> { engine.inbox()? }
    /// Answer an item of the inbox with allow or deny, or a question with text. It returns once that is delivered.
    Decides answer(id: String, answer: String) -> InboxItem { engine.answer(&id, &answer, caller).await? }
    /// Mark a row of the board as read. An open decision stays.
    Decides dismiss(id: String) -> () { engine.dismiss(&id, &caller)? }
    /// Approve a run's tests or its verified change, or accept its findings.
    Decides approve(
        run: String,
        /// The id of the inbox item that this answers. If that is no longer open, nothing is approved
        item: Option<String>,
        /// Edited tests, by path. These become the frozen ones
        #[serde(default)] tests: TestFiles,
    ) -> RunView {
        let id = engine.resolve(Some(&run), &caller).await?;
        let open = items_of(&engine.watch(&id)?.unwrap_or_default());
        if item.is_some_and(|item| open.iter().all(|open| open.id != item)) {
            return Err(Problem::refused("the run has moved on since, so nothing was approved"));
        }
        engine.command(&id, CommandRequest { edited_tests: tests, ..CommandRequest::plain(caller, Command::Approve) }).await?
    }
    /// Turn down a run's tests or its result. With a note, it goes back to the agent.
    Decides reject(run: String, note: Option<String>) -> RunView { obey(&engine, &run, caller, Command::Reject { note }).await? }
    /// Release a verified run that waits at the ship tier.
    Decides ship(run: String) -> RunView { obey(&engine, &run, caller, Command::Ship).await? }
    /// Authorise a governed run's plan, by the digest of the plan, its tests and its review.
    Decides authorise_plan(run: String, digest: String) -> RunView {
        obey(&engine, &run, caller, Command::Authorise { digest, by: String::new() }).await?
    }

    /// Run one stage of a paused governed run.
    Decides step_run(run: String, stage: Stage, /** Only from this pause */ checkpoint: Option<String>) -> RunView {
        obey(&engine, &run, caller, Command::Resume { caps: Default::default(), checkpoint, step: Some(stage) }).await?
    }

    /// Let a governed run's reviewers share a provider with the work that they judge.
    Decides waive_provider(run: String, reason: String) -> RunView {
        obey(&engine, &run, caller, Command::Waive(Waiver { by: String::new(), reason })).await?
    }

    /// Write a governed run's accepted files and their signed receipt to a new folder, once.
    Decides export_run(run: String, folder: String) -> Exported {
        engine.export(&engine.resolve(Some(&run), &caller).await?, folder.as_ref(), &caller).await?
    }

    /// Make a verified candidate the winner of its bake-off.
    Decides pick_winner(run: String, /** Replace a winner that has not landed */ #[serde(default)] instead: bool) -> GroupView {
        let run = engine.show(&engine.resolve(Some(&run), &caller).await?)?;
        let place = run.group.ok_or_else(|| Problem::usage(format!("run {} is not part of a bake-off", run.id)))?;
        engine.command_group(&place.group, GroupCommand::Pick { run: run.id, instead }, caller).await?
    }

    /// Start the lanes that an agent wrote.
    Decides approve_lanes(group: String) -> GroupView {
        direct(&engine, &group, caller, GroupCommand::Approve).await?
    }

    /// Carry on with a bake-off or a swarm. Failed lanes start afresh.
    Decides resume_group(
        group: String,
        /// A new budget in dollars
        cap: Option<String>,
        /// Lanes to go on without
        #[serde(default)] skip: Vec<String>,
    ) -> GroupView {
        direct(&engine, &group, caller, GroupCommand::Resume { budget: capped(cap)?.usd, skip }).await?
    }

    /// End a bake-off or a swarm for good.
    Decides abandon_group(group: String) -> GroupView {
        direct(&engine, &group, caller, GroupCommand::Abandon).await?
    }

    /// End a run for good.
    Decides abandon(run: String) -> RunView { obey(&engine, &run, caller, Command::Abandon).await? }
}

pub async fn call(engine: Arc<Engine>, name: &str, caller: Caller, input: Value) -> Result<Value> {
    let operation = OPERATIONS.iter().find(|operation| operation.name == name);
    let operation = operation.ok_or_else(|| Problem::usage(format!("there is no operation `{name}`")))?;
    if operation.access == Access::Decides {
        engine.require_person(&caller)?;
    }
    // A client that hangs up must not stop an operation halfway.
    tokio::spawn((operation.call)(engine, caller, input)).await.map_err(Problem::internal)?
}

fn capped(cap: Option<String>) -> Result<CapChanges> {
    let usd = cap.map(|cap| cap.parse::<MicroUsd>().map_err(Problem::usage)).transpose()?;
    Ok(CapChanges { usd, ..Default::default() })
}

async fn group_id(engine: &Engine, prefix: &str, caller: &Caller) -> Result<String> {
    engine
        .resolve_group(Some(prefix), caller)
        .await?
        .ok_or_else(|| Problem::usage(format!("`{prefix}` is no bake-off or swarm")))
}

async fn direct(engine: &Arc<Engine>, group: &str, caller: Caller, command: GroupCommand) -> Result<GroupView> {
    engine.command_group(&group_id(engine, group, &caller).await?, command, caller).await
}

fn rows(limit: Option<u32>) -> u32 {
    limit.unwrap_or(50).min(ROWS_MAX)
}

/// A person's board spans repositories, so a run is looked for in its own.
pub(crate) fn beside(engine: &Arc<Engine>, run: &str, caller: Caller) -> Caller {
    match engine.show(run) {
        Ok(run) if caller.agent.is_none() => Caller { directory: run.repository.into(), ..caller },
        _ => caller,
    }
}

async fn obey(engine: &Arc<Engine>, run: &str, caller: Caller, command: Command) -> Result<RunView> {
    engine.command(&engine.resolve(Some(run), &caller).await?, CommandRequest::plain(caller, command)).await
}

async fn settled(engine: &Arc<Engine>, id: &str) -> Result<RunView> {
    let follow = async {
        let mut page = engine.log(id, Cursor::default(), false, false).await?;
        while !page.run.settled {
            page = engine.log(id, page.cursor, false, true).await?;
        }
        Ok(page.run)
    };
    tokio::time::timeout(WAIT, follow).await.unwrap_or_else(|_| engine.show(id))
}
