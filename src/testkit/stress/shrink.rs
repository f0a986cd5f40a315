//! Cutting a scenario down to the steps that its violation needs.

use super::{Op, Plays};

/// The shortest and simplest steps found that still `fail`, within so many `attempts`.
pub fn shrink<'a>(
    mut ops: Vec<Op<'a>>,
    mut attempts: usize,
    mut fail: impl FnMut(&[Op<'a>]) -> bool,
) -> Vec<Op<'a>> {
    let mut adopt = |ops: &mut Vec<Op<'a>>, simpler: Vec<Op<'a>>| {
        attempts = attempts.saturating_sub(1);
        let is_better = attempts > 0 && fail(&simpler);
        if is_better {
            *ops = simpler;
        }
        is_better
    };
    loop {
        let before = ops.clone();
        for length in [16, 8, 4, 2, 1] {
            let mut start = 0;
            while start < ops.len() {
                let end = ops.len().min(start + length);
                let without = [&ops[..start], &ops[end..]].concat();
                if !adopt(&mut ops, without) {
                    start = end;
                }
            }
        }
        for index in 0..ops.len() {
            for model in Plays::ALL {
                if with_simpler_model(&ops, index, model).is_some_and(|it| adopt(&mut ops, it)) {
                    break;
                }
            }
        }
        if ops == before {
            return ops;
        }
    }
}

/// The steps with `model` for the job of the step at `index`, if that is simpler. A keyed job
/// changes in all its steps, or it would be another task.
fn with_simpler_model<'a>(ops: &[Op<'a>], index: usize, model: Plays) -> Option<Vec<Op<'a>>> {
    let mut ops = ops.to_vec();
    let (job, _) = job_of(&mut ops[index]).filter(|(_, now)| model < **now)?;
    for (_, plays) in ops
        .iter_mut()
        .filter_map(job_of)
        .filter(|(it, _)| *it == job)
    {
        *plays = model;
    }
    Some(ops)
}

fn job_of<'o>(op: &'o mut Op) -> Option<(u32, &'o mut Plays)> {
    match op {
        Op::Spawn { job, model, .. }
        | Op::Run { job, model, .. }
        | Op::Prompt { job, model, .. }
        | Op::Resume { job, model, .. } => Some((*job, model)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_steps_that_matter_are_left_with_the_simplest_model() {
        let spawn = |model| Op::Spawn {
            job: 1,
            agent: "any",
            model,
        };
        let mut ops = vec![Op::Pause(10); 40];
        (ops[3], ops[29]) = (spawn(Plays::Random), Op::Kill);
        let fail = |ops: &[Op]| {
            let works = |op: &Op| matches!(op, Op::Spawn { model, .. } if *model >= Plays::Works);
            ops.iter().any(works) && ops.contains(&Op::Kill)
        };
        assert_eq!(shrink(ops, 500, fail), [spawn(Plays::Works), Op::Kill]);
    }
}
