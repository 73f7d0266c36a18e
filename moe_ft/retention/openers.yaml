# How self-written replay samples begin. The model continues each one; nothing here is evaluation text.
text:
  prose: [The, In, A, When, After, Although, She, He, It was, We, According to, Researchers, During the, "History\n\nThe", On Tuesday, "Chapter 1\n\n", The river, Born in, Many people, The first, By the end of, This article, Dear, "Abstract\n\n", The species, "In 1887,", The album, The government]
  code: ["def ", "import ", "class ", "from typing import", "def get_", "def is_", "def count_", "#include <", "function ", "SELECT ", "package main\n", "public class ", "#!/bin/bash\n", "fn ", "const ", "def sort_", "<!DOCTYPE html>\n", "{\n  \""]
  maths: ["Problem:", "Theorem.", "Let $x", "Question: A", "Solve for", "Example 3. Find", "Q: If", "The probability"]
  languages: [Der, Dans le, El, Il, Uma, В этом, 我们, 日本の, 한국, في, De eerste, 在]
chat:
  general: [What, How do I, Why, Can you, Explain, Write a short, Give me, I, Who, My, Is it, Tell me, Summarize, Which, Please, "Hi,", List three, Where, What is the difference, I need help, Describe, Should I, Rewrite this, When did, Translate, "Classify", Thanks]
  code: [Write a Python function that, How can I use, "Fix this code:", Write a SQL query, Implement]
  maths: [A shop sells, If a, Calculate, Tom has 12, What is 15, Solve, There are 48, Maria earns $]
  languages: [Wie, Quelle est, ¿Cómo, 请, 什么是, Qual é, Как, どうすれば]
# Offered in some conversations, where the chat template takes tools.
tools:
  - type: function
    function:
      name: get_weather
      description: Get the weather in a city.
      parameters: {type: object, properties: {city: {type: string, description: The city.}}, required: [city]}
tool_requests: [What is the weather in, Will it rain in, How warm is it in, Do I need a coat in]
