//! Putting Chat Completions tool calls together from their fragments.
//!
//! OpenAI gives each call an index of its own, and its id and name once. Servers that copy it
//! leave out or repeat any of the three, so a fragment's content also decides where it belongs.

use super::{body::is_object, draft::Draft};
use crate::{
    models::ModelError,
    protocol::{Opaque, ToolCall},
};

/// One piece of a call. What it does not carry is empty.
pub struct Fragment<'a> {
    pub index: Option<i64>,
    pub id: &'a str,
    pub name: &'a str,
    pub arguments: &'a str,
    pub opaque: Option<Opaque>,
}

#[derive(Default)]
pub struct Calls(Vec<Partial>);

#[derive(Default)]
struct Partial {
    index: Option<i64>,
    call: ToolCall,
    /// The name has come again since the last arguments: a repeat, or the start of a twin.
    named_again: bool,
}

impl Calls {
    pub fn add(&mut self, fragment: Fragment, draft: &mut Draft) -> Result<(), ModelError> {
        let opaque = fragment.opaque.as_ref().map_or(0, |it| it.json.len());
        draft.count(fragment.id.len() + fragment.name.len() + fragment.arguments.len() + opaque)?;

        let mut at = match self.find(&fragment) {
            Some(at) => at,
            None => self.open(fragment.index, ToolCall::default(), draft)?,
        };
        let Partial {
            call, named_again, ..
        } = &mut self.0[at];
        if call.id.is_empty() {
            call.id.push_str(fragment.id);
        }
        if call.name == fragment.name {
            *named_again = true;
        } else {
            call.name.push_str(fragment.name);
        }
        let arguments = fragment.arguments;
        if !arguments.is_empty()
            && std::mem::take(named_again)
            && arguments.trim_start().starts_with('{')
            && is_object(&call.arguments)
        {
            if !fragment.id.is_empty() && arguments == call.arguments {
                return Ok(()); // The whole call, sent once more.
            }
            let twin = ToolCall {
                id: call.id.clone(),
                name: call.name.clone(),
                ..ToolCall::default()
            };
            at = self.open(fragment.index, twin, draft)?;
        }
        let call = &mut self.0[at].call;
        call.arguments.push_str(arguments);
        call.opaque = call.opaque.take().or(fragment.opaque);
        Ok(())
    }

    /// The call that `fragment` goes on with, if it does not clearly begin one.
    fn find(&self, fragment: &Fragment) -> Option<usize> {
        let Fragment {
            index, id, name, ..
        } = *fragment;
        let same_index = |it: &Partial| index.is_none() || it.index == index;
        let same_id = |it: &Partial| !id.is_empty() && it.call.id == id && same_index(it);
        let at = self.0.iter().rposition(same_id);
        let at = at.or_else(|| self.0.iter().rposition(same_index))?;
        let call = &self.0[at].call;

        let other_id = !id.is_empty() && !call.id.is_empty() && id != call.id;
        let other_name = !name.is_empty() && !call.name.is_empty() && name != call.name;
        let only_arguments = name.is_empty() && !fragment.arguments.is_empty();
        let rest_of_name = id.is_empty() && !call.id.is_empty() && call.arguments.is_empty();
        let begins = (other_id && !only_arguments) || (other_name && !rest_of_name);
        (!begins).then_some(at)
    }

    fn open(
        &mut self,
        index: Option<i64>,
        call: ToolCall,
        draft: &mut Draft,
    ) -> Result<usize, ModelError> {
        draft.count_part()?;
        self.0.push(Partial {
            index,
            call,
            named_again: false,
        });
        Ok(self.0.len() - 1)
    }

    pub fn finish(self) -> impl Iterator<Item = ToolCall> {
        let calls = self.0.into_iter().map(|partial| partial.call);
        calls.filter(|call| !call.name.is_empty() || !call.arguments.is_empty())
    }
}
