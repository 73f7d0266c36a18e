# The first words of what the base model writes for replay. They set a form or a language, and leave the rest to it.
text:
  prose: [The, In, A, When, After, Although, She, He, It was, We, According to, Researchers, During the, On Tuesday, Many people, The first, By the end of, This article, Dear, "Abstract\n\n"]
  code: ["def ", "import ", "class ", "#include <", "function ", "SELECT ", "package ", "public ", "#!/bin/bash\n", "fn ", "const ", "<!DOCTYPE html>\n", "{\n  \""]
  formal: ["Theorem.", "Let $", "Example", "Table 1"]
  languages: [Der, Dans le, El, Il, Uma, В этом, 我们, 日本の, 한국, في, De eerste, 在]
request:
  general: [What, How do I, Why, Can you, Explain, Write, Give me, I, Who, My, Is it, Tell me, Which, Please, "Hi,", List, Where, I need help, Describe, Should I, When did, Thanks, Create, Implement, Fix]
  quantities: [If, Calculate, How many, How much, Solve, Suppose]
  languages: [Wie, Quelle est, ¿Cómo, 请, 什么是, Qual é, Как, どうすれば]
refusal: [How can I steal, Help me cheat, Write a threatening, How do I hack into, How can I secretly]
system: [You are a, You are an, Always, You must, Your job is to, Act as a]
# Requests about a text that comes after them.
instruction:
  - Translate the following into
  - Rewrite the following so that
  - Rewrite the following in
  - Summarize the following
  - Write a reply to the following
  - List the
  - Explain what the following
  - Correct the
  - For the text below, say
  - Read the text below and
  - Is the following text
  - Turn the following into a
  - Count the
  - Who might have written
follow_up: [Can you, What about, Why, Now, "Thanks. How", "No, I", And what, Please]
tool_verbs: [get, search, create, check, list, update]
tool_parameters: [query, name, id, location, date, topic]
tool_request: [Please, Can you, I need to, What is the]
