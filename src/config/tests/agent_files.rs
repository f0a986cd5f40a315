use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;
use crate::protocol::{Agent, BUILT_IN_TOOLS, Thinking};

/// The agent with this front matter, if it loads, and the problems.
fn read(front: &str) -> (Option<Agent>, String) {
    read_bytes(format!("---\n{front}\n---\nWork.\n").as_bytes())
}

fn read_bytes(file: &[u8]) -> (Option<Agent>, String) {
    let scratch = Scratch::new();
    scratch.write("home/agents/a.md", file);
    let all = load(scratch.sources().known_tools(["lookupOrder"]));
    let problems: Vec<_> = all.problems.iter().map(|p| p.message.as_str()).collect();
    (
        all.agents.get("a").map(|a| (**a).clone()),
        problems.join("\n"),
    )
}

#[track_caller]
fn clean(front: &str) -> Agent {
    let (agent, problems) = read(front);
    assert_eq!(problems, "", "{front}");
    agent.unwrap()
}

#[test]
fn the_samples_load_as_their_authors_meant() {
    let dir = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/agents");
    let all = load(Sources::default().agents(dir));
    let agent = |name: &str| &all.agents[name];

    assert_eq!(agent("plain").tools, ["read", "grep"]);
    assert_eq!(agent("plain").thinking, Some(Thinking::Off));
    assert_eq!(agent("plain").prompt, "Review the change.");
    assert_eq!(
        agent("colon").description,
        "Use when a query is slow. Typical causes: missing indexes, stale statistics #1 first"
    );
    assert_eq!(agent("colon").tools, ["read", "grep", "find"]);
    assert_eq!(agent("colon").model.as_deref(), Some("sonnet"));
    assert_eq!(
        agent("spill").description,
        "Writes release notes. For instance:\n\n<example>\nContext: a tag was pushed\n\
         user: \"What changed?\"\nassistant: \"I will ask the spill agent.\"\n</example>"
    );
    assert_eq!(agent("spill").tools, ["read", "write", "edit"]);
    assert_eq!(
        agent("api.v2-checker").description,
        "Checks an API against its schema."
    );
    assert_eq!(
        agent("api.v2-checker").tools,
        ["read", "delegate", "subagent"]
    );
    assert_eq!(agent("api.v2-checker").model.as_deref(), Some("inherit"));
    assert!(agent("unnamed").tools.is_empty());
    assert_eq!(
        agent("denied").tools,
        ["read", "grep", "find", "ls", "edit"]
    );
    assert!(agent("foreign").tools.is_empty());
    assert_eq!(agent("windows").description, "Prüft Übersetzungen");
    assert_eq!(agent("windows").prompt, "Prüfe den Text.");
    assert!(!all.agents.contains_key("broken"));

    assert!(reports(&all, "spill.md", "`WebFetch`"));
    assert!(reports(
        &all,
        "foreign.md",
        "`WebSearch`, `Bash(git diff:*)`"
    ));
    assert!(reports(&all, "broken.md", "`description` is missing"));
    assert_eq!(all.problems.len(), 3);
}

#[test]
fn every_way_to_write_a_tool_list_gives_the_same_tools() {
    for list in [
        "tools: read, grep",
        "tools: Read,Grep,",
        "tools: read grep",
        "tools: read; grep # not bash",
        "tools: \"read, grep\"",
        "tools: ['read', \"grep\"]",
        "tools: [\n  read,\n  grep\n]",
        "tools:\n- read\n# - bash\n- grep",
        "tools:\n\t- read\n\t- grep",
        "tools: >-\n  read,\n  grep",
        "tools: read,\n  grep",
        "tools:read,grep",
        "tools : read, grep  ",
        "tools:\u{a0}read, grep",
        "tools = read, grep",
        "tools read, grep",
        " tools: read, grep",
        "\ttools: read, grep",
        "\"tools\": read, grep",
        "TOOLS: read, grep",
        "tool: read, grep",
        "toosl: read, grep",
        "allowed-tools: read, grep",
        "Allowed Tools: read, grep",
        "tools: read, grep\ntools: read, grep",
    ] {
        for description in ["d", "\"d\"", ">\n          d", "d:\n<e>\nuser: hi\n</e>"] {
            let agent = clean(&format!("description: {description}\n{list}\nmodel: m"));
            assert_eq!(agent.tools, ["read", "grep"], "{description} {list}");
            assert_eq!(agent.model.as_deref(), Some("m"));
        }
    }
}

#[test]
fn wildcards_and_the_tools_of_hosts_and_servers_are_known() {
    for (list, tools) in [
        ("*", &["*"][..]),
        ("['*', Task]", &["*", "delegate", "subagent"]),
        ("[]", &[]),
        ("None", &[]),
        ("lookuporder, lookup*", &["lookupOrder", "lookup*"]),
        ("mcp__git, mcp__a.b__Get", &["mcp__git__*", "mcp__a_b__Get"]),
        ("mcp__*", &["mcp__*"]),
    ] {
        assert_eq!(
            clean(&format!("description: d\ntools: {list}")).tools,
            tools
        );
    }
    assert_eq!(clean("description: d").tools, BUILT_IN_TOOLS);
}

#[test]
fn a_tool_list_in_doubt_gives_nothing_and_says_so() {
    for list in [
        "tools:",
        "tools: null",
        "tools: \"\"",
        "tools: # read",
        "tools: false",
        "tools: {bash: false}",
        "tools:\n  bash: false\n  write: false",
        "tools: Bash(git log, write)",
        "tools: Bash(git log, write",
        "tools: Bash (git only)",
        "tools: Task(scout)",
        "tools: everything but bash",
        "tools: *, !bash",
        "tools: *, -bash",
        "tool_access: read",
        "permission:\n  bash: deny",
    ] {
        let (agent, problems) = read(&format!("description: d\n{list}"));
        assert_eq!(agent.unwrap().tools, [""; 0], "{list}");
        assert_ne!(problems, "", "{list}");
    }
}

#[test]
fn a_deny_list_forbids_whatever_it_may_have_meant() {
    for list in [
        "disallowedTools: Bash, write",
        "disallowed_tools: [bash, write]",
        "Disallowed-Tools:\n  - bash\n  - write",
        "disalowedTools: bash write",
        "excludeTools: bash and write",
        " disallowedTools: bash/write",
        "disallowedTools: Bash(rm -rf:*), Write(/etc/**, /usr/**)",
        "disallowedTools: bsah, wrte, WebFetch",
        "disallowedTools: Bash*, w*e",
    ] {
        let agent = read(&format!("description: d\n{list}")).0.expect(list);
        assert_eq!(
            agent.tools,
            ["read", "grep", "find", "ls", "edit"],
            "{list}"
        );
    }
    let agent = clean("description: d\ntools: *, Task\ndisallowedTools: Agent, mcp__git");
    assert_eq!(agent.tools, ["*"]);
    assert_eq!(
        agent.disallowed_tools,
        ["delegate", "subagent", "mcp__git__*"]
    );
    assert!(
        clean("description: d\ntools: read, Task\ndisallowedTools: *")
            .tools
            .is_empty()
    );
    assert_eq!(
        clean("description: d\npermissionMode: plan").tools,
        ["read", "grep", "find", "ls"]
    );
    assert_eq!(
        clean("description: d\ntools: ls, bash\nreadonly: true").tools,
        ["ls"]
    );
}

#[test]
fn what_cannot_be_read_safely_is_not_loaded() {
    for (front, cause) in [
        ("tools: read\ntools: bash", "`tools` is given twice"),
        ("tools: read\nallowed-tools: bash", "mean the same"),
        (
            "disallowedTools: bash\ndisallowed_tools: write",
            "mean the same",
        ),
        ("disallowedTools: {bash: true}", "not a list"),
        ("disallowedTools: true", "not a list"),
        ("disallowedTools: Bash(rm, write", "not a list"),
        ("agents:\n  scout: true", "not a list"),
        ("isolation: wroktree", "`isolation` must be"),
        ("output: {type: object", "not valid YAML"),
        ("output: {type: thing}", "not a valid JSON Schema"),
        ("name: a\n  b", "`name` must be one line"),
        (
            "---\nmore\ntools: read",
            "ends the front matter before `tools: read`",
        ),
    ] {
        let (agent, problems) = read(&format!("description: d\n{front}"));
        assert_eq!(agent, None, "{front}");
        assert!(problems.contains(cause), "{front}: {problems}");
    }
    for (file, cause) in [
        ("", "must begin with front matter"),
        ("description: d\n---\n", "must begin with front matter"),
        ("---\ndescription: d\ntools: read\n", "no closing"),
        ("---\nno bash\ndescription: d\n---\n", "`no bash` is not"),
        ("---\ndescription:\n---\n", "`description` is missing"),
    ] {
        let (agent, problems) = read_bytes(file.as_bytes());
        assert_eq!(agent, None, "{file}");
        assert!(problems.contains(cause), "{file}: {problems}");
    }
}

#[test]
fn descriptions_keep_their_text_and_nothing_else() {
    for (written, description) in [
        ("Finds bugs: all\nauthor: me\n# note", "Finds bugs: all"),
        ("Finds\n  bugs: all", "Finds bugs: all"),
        ("\n  Finds\n  bugs", "Finds bugs"),
        ("\"Finds\\nbugs\" # note", "Finds\nbugs"),
        ("'It''s\n  model: m'", "It's model: m"),
        ("\"Fast\" finder", "\"Fast\" finder"),
        ("[beta] *finds* & {fixes}", "[beta] *finds* & {fixes}"),
        ("|\n  One\n  ---\n  tools: bash", "One\n---\ntools: bash"),
        ("Use for:\nuser: hi\ncolor: red", "Use for:\nuser: hi"),
        (
            "A\nmore\nOutput: a table\nagent: hi",
            "A\nmore\nOutput: a table\nagent: hi",
        ),
        ("42", "42"),
    ] {
        let agent = clean(&format!("description: {written}\ntools: ls"));
        assert_eq!(agent.description, description);
        assert_eq!(agent.tools, ["ls"]);
    }
}

#[test]
fn the_other_keys_are_read() {
    let agent = clean(
        "description: d\nmodel: 'ollama/qwen3:8b' # local\nthinking: High\nskills: pdf, kit:sql\n\
         agents: [scout]\nisolation: worktree\nhandoffs:\n- name: b\n  agent: c\nmeta:\n  model: x",
    );
    assert_eq!(agent.model.as_deref(), Some("ollama/qwen3:8b"));
    assert_eq!(agent.thinking, Some(Thinking::High));
    assert_eq!(agent.skills, ["pdf", "kit:sql"]);
    assert_eq!(agent.agents.unwrap(), ["scout"]);
    assert!(agent.worktree);
    assert_eq!(clean("description: d\nagents:").agents, Some(vec![]));
    assert_eq!(clean("description: d\nagents: '*'").agents, None);

    let (agent, problems) = read("description: d\nthinking: lots\noutput: notes.md");
    assert_eq!(agent.map(|a| (a.thinking, a.output)), Some((None, None)));
    assert!(
        problems.contains("`lots`") && problems.contains("`output`"),
        "{problems}"
    );
}

#[test]
fn an_output_schema_is_yaml_or_json() {
    let schema = json!({"description": "no", "properties": {"tools": {"type": "string"}}});
    for written in [
        "\n  description: no\n  properties:\n    tools:\n      type: string".into(),
        format!(" {schema}"),
        format!(" {schema:#}"),
        format!(" |\n  {schema}"),
    ] {
        let agent = clean(&format!("description: d\noutput:{written}\ntools: ls"));
        assert_eq!(agent.output.as_ref(), Some(&schema), "{written}");
    }
}

#[test]
fn how_a_file_was_saved_changes_nothing() {
    let text = "---\ndescription: Prüft\ntools:\n  - read\n---\nEins.\nZwei.\n";
    let expected = read_bytes(text.as_bytes());
    assert_eq!(expected.0.as_ref().unwrap().prompt, "Eins.\nZwei.");
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for file in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.replace('\n', "\r").into(),
        format!("\n\n{}", text.replace("---", "---  ")).into(),
    ] {
        assert_eq!(read_bytes(&file), expected);
    }
    assert!(
        read_bytes(b"---\ndescription: Pr\xfcft\n---\n")
            .1
            .contains("UTF-8")
    );
}

#[test]
fn the_largest_files_take_no_more_than_one_pass() {
    for line in [
        "Description: d\n",
        "tools: read\n",
        "a: b\n",
        "  - mcp__a\n",
        "#\n",
    ] {
        let (agent, _) = read(&format!("tools:\n{}", line.repeat(1_000_000 / line.len())));
        assert!(agent.is_none_or(|agent| agent.tools.is_empty()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn nothing_around_a_tool_list_widens_it(
        before in "([a-c é:#\"'|>\\[\\]{}()\t-]{0,8}\n){0,4}",
        after in "([a-c é:#\"'|>\\[\\]{}()\t-]{0,8}\n){0,4}",
    ) {
        let (agent, problems) = read(&format!("description: d{before}\ntools: read\n{after}"));
        match agent {
            Some(agent) => prop_assert!(agent.tools.iter().all(|tool| tool == "read")),
            None => prop_assert!(problems.contains("not loaded")),
        }
    }
}

#[test]
fn a_file_gives_a_strategy_and_makes_forks() {
    let agent = clean(
        "description: d\ncontext: Fork\non-child-failure: cancel\ndeadlineMs: 90000\nrestart:\n  maxRestarts: 1\n  backoffMs: 5",
    );
    assert!(agent.fork);
    let restart = json!({"maxRestarts": 1, "windowMs": 60_000, "backoffMs": 5});
    assert_eq!(
        json!(agent.strategy),
        json!({"restart": restart, "onChildFailure": "cancel", "deadlineMs": 90_000})
    );

    for (line, problem) in [
        ("deadlineMs: 5m", "whole number"),
        ("deadlineMs: 0", "above 0"),
        ("onChildFailure: stop", "`continue` or `cancel`"),
    ] {
        let (agent, problems) = read(&format!("description: d\n{line}"));
        assert!(agent.is_none() && problems.contains(problem), "{problems}");
    }
    for line in [
        "deadline: 1s",
        "fork: true",
        "contxt: fork",
        "context: forked",
        "onChildError: cancel",
        "restarts: 3",
        "strategy:\n  deadlineMs: 5",
    ] {
        let (agent, problems) = read(&format!("description: d\n{line}"));
        assert!(
            agent.is_some() && problems.contains("did you mean"),
            "{line}: {problems}"
        );
    }
    let (agent, problems) = read("description: d\nrestart: always");
    assert!(agent.unwrap().strategy.restart.is_none() && problems.contains("`restart`"));
}

#[test]
fn the_word_context_in_a_description_or_with_another_value_makes_no_fork() {
    let agent = clean(
        "description: Use it\nfor example when\ncontext: the user has a bug\nrestart: it helps\nuser: help\ntools: read",
    );
    assert!(
        !agent.fork && agent.description.ends_with("user: help"),
        "{agent:?}"
    );
    assert!(!clean("context:\n  - notes.md\ndescription: d").fork);
}

#[test]
fn a_file_locks_its_model_and_adds_request_fields() {
    let agent = clean("description: A.\nlockModel: true\nsamplingParams:\n  temperature: 0.2");
    assert_eq!(
        (agent.locks_model, json!(agent.sampling)),
        (true, json!({"temperature": 0.2}))
    );
    for (line, says) in [
        ("lockModel: maybe", "`lockModel`"),
        ("samplingParams: {tools: []}", "`tools`"),
    ] {
        let (agent, problems) = read(&format!("description: A.\n{line}"));
        assert!(agent.is_none() && problems.contains(says), "{problems}");
    }
}
