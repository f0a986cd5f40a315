//! Holding each model request against what its job was allowed, and what was decided before.

use std::collections::BTreeSet;

use super::{
    ledger::{Brief, Job, STEER},
    questions::wrong_answer,
    setting::Setting,
    witness::{Evidence, session_of},
};
use crate::{Message, Part, Place, SubagentId, protocol::notes, testkit::Scene};

pub fn examine(
    evidence: &mut Evidence,
    setting: &Setting,
    place: &Place,
    scene: &Scene,
    brief: Option<Brief>,
) {
    let (id, mut broken) = (place.subagent, Vec::new());
    if let Err(why) = scene.check() {
        broken.push((6, format!("{id} sent an invalid history: {why}")));
    }
    broken.extend(wrong_answer(scene).map(|it| {
        (
            20,
            format!("{id} got the answer to {it:?} for another call"),
        )
    }));
    let mut steers = BTreeSet::new();
    let mut texts = scene.user_messages();
    if let Some(twice) = texts.find(|text| text.starts_with(STEER) && !steers.insert(*text)) {
        broken.push((5, format!("the history of {id} holds {twice:?} twice")));
    }
    evidence
        .steers_sent
        .extend(steers.into_iter().map(String::from));
    if let Some(requests) = evidence.report.agents.get_mut(&*place.agent) {
        *requests += 1;
    }

    let inherited = brief.and_then(|brief| evidence.forks.remove(&brief.to_string()));
    // In a small window it may have been summarised first.
    if let Some((messages, system)) = inherited.filter(|_| setting.context_window.is_none())
        && !(scene.messages.starts_with(&messages) && system.is_none_or(|it| it == scene.system))
    {
        let differs = messages
            .iter()
            .zip(&scene.messages)
            .find(|(had, has)| had != has);
        broken.push((
            17,
            format!("the request of {id} does not begin as its parent's last one did: {differs:?}"),
        ));
    }

    let ledger = &mut evidence.sessions[session_of(place)];
    let earlier = ledger
        .answers
        .range((id, 0)..(id, place.generation))
        .next_back();
    let asked_again = earlier
        .and_then(|(_, answer)| answer.as_deref())
        .is_some_and(|answer| asks_again(scene, answer));
    ledger.answers.insert((id, place.generation), None);
    if let Some(brief) = brief
        && let Some(job) = ledger.job(brief.job)
    {
        if asked_again {
            broken.push((
                11,
                format!("{id} had given its answer, and is asked for another"),
            ));
        }
        job.requests += 1;
        let budgets = job.grants.iter().map(|it| setting.limits(*it).max_tokens);
        let is_spent = budgets
            .max()
            .flatten()
            .is_some_and(|most| job.tokens >= most);
        job.requests_over_budget += usize::from(is_spent);
        broken.extend(exceeded_limit(job, setting, place, scene, brief));
        if job
            .runners
            .get_mut(&brief.to_string())
            .is_some_and(|it| *it.get_or_insert(id) != id)
        {
            broken.push((
                19,
                format!("a function had a child for {brief}, and {id} does it again"),
            ));
        }
        if let Some(runner) = job.runner.as_mut().filter(|_| brief.part == 0) {
            let prompts = scene
                .user_messages()
                .filter(|text| Brief::parse(text) == Some(brief));
            if *runner.get_or_insert(id) != id || prompts.count() > 1 {
                broken.push((
                    14,
                    format!("job {} has a key, and {id} runs it again", brief.job),
                ));
            }
        }
    }
    evidence.violations.extend(broken);
}

/// Whether the history ends with `answer` and then nothing but the request to carry on.
fn asks_again(scene: &Scene, answer: &str) -> bool {
    let [.., reply, note] = &scene.messages[..] else {
        return false;
    };
    matches!(&**reply, Message::Assistant(parts) if Part::text_of(parts) == answer)
        && matches!(&**note, Message::User(note) if note.contains(notes::CONTINUE) && !note.contains("finished:"))
}

fn exceeded_limit(
    job: &Job,
    setting: &Setting,
    place: &Place,
    scene: &Scene,
    brief: Brief,
) -> Option<(u8, String)> {
    let limits = job.grants.iter().map(|grant| setting.limits(*grant));
    let limits = limits.max_by_key(|limits| limits.max_requests)?;
    let since_prompt = scene.messages.iter().rev();
    let since_prompt = since_prompt
        .take_while(|it| !matches!(&***it, Message::User(text) if Brief::parse(text).is_some()));
    let replies = since_prompt
        .filter(|it| matches!(***it, Message::Assistant(_)))
        .count() as u32;
    let (id, number) = (place.subagent, brief.job);
    if job.requests > limits.max_requests {
        let most = limits.max_requests;
        Some((
            15,
            format!(
                "job {number} has sent {} requests, on a budget of {most}",
                job.requests
            ),
        ))
    } else if job.requests_over_budget > limits.max_concurrent_subagents + 1 {
        let message = format!(
            "job {number} goes on after {} tokens, which is over its budget",
            job.tokens
        );
        Some((15, message))
    } else if replies >= limits.max_turns + job.continuations {
        // A kill can keep a reply and lose the count of its turn.
        Some((
            12,
            format!(
                "{id} has had {replies} turns, and began with {}",
                limits.max_turns
            ),
        ))
    } else if id != SubagentId::MAIN && place.ancestors.len() >= limits.max_depth {
        Some((12, format!("{id} lies deeper than job {number} may go")))
    } else {
        None
    }
}
