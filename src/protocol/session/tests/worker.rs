//! A worker and its actor, as a machine sees them.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::world::World;
use crate::protocol::{
    Awaited, Caller, Code, Estimate, Reason, Result, SubagentId, ToolResult, WaitFor, session::*,
};

/// The numbers with which [`Worker::step`] chooses what a model does. Any other is a plain tool call.
pub const ANSWER: usize = 0;
pub const DELEGATE: usize = 1;
pub const SPAWN: usize = 2;
pub const JOIN: usize = 3;
pub const PAUSE: usize = 4;
pub const CHOICES: usize = 7;

pub struct Worker {
    pub run: RunKey,
    pub parent: SubagentId,
    caller: Caller,
    pub next: Next,
    /// The call on which it waits for a directive.
    pub waits_for: Option<CallId>,
    pub inbox: BTreeMap<u32, Arc<str>>,
    calls: u32,
    pub is_told_to_stop: bool,
    pub has_stopped: bool,
}

/// What it does when it next runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    Restart,
    Start,
    /// With the numbers of the steering messages to bring.
    BeginTurn(Range<u32>),
    Request,
    Reply,
    StartCall(usize),
    Call(usize),
    /// Once this command of its tool has its reply.
    FinishCall(Option<CallId>),
    Conclude,
    Fail,
    Nothing,
}

impl Worker {
    pub fn new(launch: &Launch) -> Self {
        Self {
            run: (&launch.run).into(),
            parent: launch.works_for.unwrap_or(SubagentId::MAIN),
            caller: Caller::inside(launch.run.subagent, launch.place.generation),
            next: Next::Start,
            waits_for: None,
            inbox: BTreeMap::new(),
            calls: 0,
            is_told_to_stop: false,
            has_stopped: false,
        }
    }

    pub fn call_id(&self) -> String {
        format!("call {}", self.calls)
    }

    pub fn hear(&mut self, directive: Result<Directive>) {
        self.waits_for = None;
        self.next = match (directive, &self.next) {
            (Ok(Directive::Recover(_)), _) => Next::Start,
            (Ok(Directive::Go | Directive::AnotherTurn | Directive::AnswerAgain), _) => {
                Next::BeginTurn(0..0)
            }
            (Ok(Directive::FetchSteers(numbers)), _) => Next::BeginTurn(numbers),
            (Ok(Directive::Turn(_)), _) => Next::Request,
            (Ok(Directive::Send(_)), _) => Next::Reply,
            (Ok(Directive::Call { .. }), Next::StartCall(choice)) => Next::Call(*choice),
            (Ok(other), next) => panic!("{other:?} is no answer to {next:?}"),
            (Err(error), _) if error.code == Code::Archive => Next::Fail,
            (Err(_), _) => Next::Nothing,
        };
    }

    /// Its actor dies, and the next one starts with an empty inbox.
    pub fn crash(world: &mut World, id: SubagentId) {
        let worker = world.workers.get_mut(&id).unwrap();
        let (run, left) = (
            worker.run,
            std::mem::replace(&mut worker.next, Next::Restart),
        );
        (worker.waits_for, worker.is_told_to_stop) = (None, false);
        worker.inbox.clear();
        if let Next::FinishCall(Some(call)) = left {
            world.give(Input::Abandon(call));
        }
        world.give(Input::Progress(
            run,
            None,
            Progress::Crashed("a test".into()),
        ));
        world.give(Input::SubagentStarted(run));
    }

    /// Has `id` take its next step, and says whether it could.
    pub fn step(world: &mut World, id: SubagentId, choice: usize) -> bool {
        let call = world.new_call();
        let Some(worker) = world.workers.get_mut(&id).filter(|it| !it.has_stopped) else {
            return false;
        };
        let (run, number) = (worker.run, worker.calls);
        if worker.is_told_to_stop {
            worker.has_stopped = true;
            if let Next::FinishCall(Some(call)) = worker.next {
                world.give(Input::Abandon(call));
            }
            world.give(Input::Progress(
                run,
                None,
                Progress::Stopped(StopReport::default()),
            ));
            return true;
        }
        let (progress, then) = match worker.next.clone() {
            _ if worker.waits_for.is_some() => return false,
            Next::Nothing => return false,
            Next::Restart => (Progress::Restart, None),
            Next::Start => (Progress::Start { open_calls: 0 }, None),
            Next::BeginTurn(numbers) => {
                let Some(steers) = numbers.map(|it| worker.inbox.get(&it).cloned()).collect()
                else {
                    return false;
                };
                (
                    Progress::BeginTurn(TurnStart {
                        steers,
                        ..TurnStart::default()
                    }),
                    None,
                )
            }
            Next::Request => (Progress::Request(Estimate(1, 0.0)), None),
            Next::Reply if choice == PAUSE => {
                (Progress::Pause(world.now + 10), Some(Next::Request))
            }
            Next::Reply => {
                let (entries, output, calls) =
                    (Vec::new(), "text".into(), usize::from(choice != ANSWER));
                worker.calls += 1;
                let then = if choice == ANSWER {
                    Next::Conclude
                } else {
                    Next::StartCall(choice)
                };
                (
                    Progress::Replied {
                        entries,
                        output,
                        calls,
                    },
                    Some(then),
                )
            }
            Next::StartCall(_) => {
                let (call_id, tool, arguments) = (worker.call_id(), "tool".into(), "{}".into());
                (
                    Progress::StartCall(CallStart {
                        number,
                        call_id,
                        tool,
                        arguments,
                        wait: None,
                    }),
                    None,
                )
            }
            Next::Call(choice) => return Self::call_tool(world, id, choice),
            Next::FinishCall(Some(command)) if world.replies[&command].is_none() => return false,
            Next::FinishCall(_) => {
                let result = ToolResult {
                    call_id: worker.call_id(),
                    content: "done".into(),
                    is_error: false,
                };
                let end = CallEnd {
                    number,
                    tool: "tool".into(),
                    result,
                    file: None,
                    was_wait: false,
                };
                (Progress::FinishCall(end), Some(Next::BeginTurn(0..0)))
            }
            Next::Conclude => (Progress::Conclude { is_valid: true }, None),
            Next::Fail => (
                Progress::Fail(Reason::Archive.because("a test")),
                Some(Next::Nothing),
            ),
        };
        let call = then.is_none().then_some(call);
        (worker.waits_for, worker.next) = (call, then.unwrap_or(worker.next.clone()));
        world.give(Input::Progress(run, call, progress));
        true
    }

    fn call_tool(world: &mut World, id: SubagentId, choice: usize) -> bool {
        let Self { caller, calls, .. } = world.workers[&id];
        let patience = Patience {
            limit_ms: None,
            ends_at_steer: true,
            ends_at_question: true,
            cancels_if_abandoned: false,
        };
        let command = match choice {
            DELEGATE => {
                let awaited = Awaited::Delegate(format!("{id} {calls}").into());
                Some(world.spawn(Some(SpawnJoin {
                    awaited,
                    again: false,
                    patience,
                })))
            }
            SPAWN => Some(world.spawn(None)),
            JOIN => Some(Command::Join(Join {
                ids: None,
                wait_for: WaitFor::All,
                patience,
            })),
            _ => None,
        };
        let call = command.map(|command| world.command(caller, Some(calls), command));
        world.workers.get_mut(&id).unwrap().next = Next::FinishCall(call);
        true
    }
}
