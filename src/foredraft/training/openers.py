"""Opening words for the prompts that a model generates. Without them, most begin with "Can you"."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Opener:
    start: str
    task: str | None = None  # if set, the model writes a passage, and this follows it


def _choices(text: str) -> list[str]:
    return [choice.strip() for choice in text.split("|")]


_SUBJECTS = _choices("""
    history | physics | chemistry | biology | medicine | nutrition | astronomy | geography | economics | law
    | politics | philosophy | psychology | music | film | literature | painting | sport | football | cooking
    | travel | gardening | parenting | education | careers | marketing | personal finance | the climate
    | animals | the ocean | computers | the internet | machine learning | engineering | architecture | cars
    | religion | languages | games | fitness | television | crime | the weather | business | war | farming
""")
_QUESTIONS = _choices("""
    What is | What are | What was | What does | Who was | Who is | Who wrote | When did | When was | Where is
    | Where did | Why do | Why is | Why did | How do | How does | How can I | How many | How would you | Which
    | Is it true that | Explain | Describe | Compare | List | Give me | Suggest | Tell me about | Should I
    | I need help with | I'm planning | I am a | Imagine you are | Pretend to be | My friend | Analyze
""")
_WRITING = _choices("""
    Write a story about | Write a poem about | Write an email to | Write a blog post about | Write an essay on
    | Write a letter | Write a review of | Write a dialogue between | Compose a | Draft a | Write a speech
""")
_LANGUAGES = _choices("Python | Python | Python | JavaScript | C++ | Java | SQL | Bash | HTML | Rust")
_CODING = _choices("""
    Write a {} function that | Write a {} program to | In {}, how do I | Using {}, implement
    | Write {} code that finds | Develop a {} script that
""")
_NAMES = _choices("Anna | Ben | Carlos | Dana | Emily | Farid | Grace | Hiro | Jack | Maria | Tom | A farmer")
_SUMS = _choices("""
    {name} has {n} | {name} buys {n} | {name} earns ${n} | {name} walks {n} | A shop sells {n} | There are {n}
    | A train travels {n} | A class of {n} | If {n} | Solve for x: {n} | What is {n}% of | A rectangle is {n}
    | Find the | Calculate the | What is the probability that
""")
_TEXTS = _choices(
    "news article | report | encyclopedia entry | story | interview | review | biography | email"
)
_TEXT_STARTS = _choices(
    "The | A | In | On | When | After | Last | Police | Researchers | It | For | At | Two"
)
_TASKS = _choices("""
    Summarize the text above. | Summarize this in three sentences. | What are the key points?
    | Rewrite this more simply. | Correct any mistakes in it. | List the names, dates and numbers in it.
    | According to the text, who is involved, and what happened? | Ask a question about this, and answer it.
""")
_FOREIGN = {
    "French": _choices("Le | La | Les | Nous | Il"),
    "German": _choices("Der | Die | Das | Wir | Im"),
    "Spanish": _choices("El | La | Los | En | Cuando"),
}
_EUROPEAN_QUESTIONS = _choices(
    "Explique | Pourquoi | Warum | Erkläre mir | ¿Cómo | Escribe | Come si | Почему"
)
_CHINESE_QUESTIONS = _choices(
    "请解释 | 为什么 | 请写一段关于 | 我想知道 | 如何 | 请介绍一下 | 什么是 | 请比较"
)
# Without a subject, SmolLM3-3B's Chinese questions were all about programming.
_CHINESE_SUBJECTS = _choices(
    "古代 | 健康 | 动物 | 音乐 | 经济 | 教育 | 城市 | 运动 | 传统 | 地球 | 植物 | 家庭 | 电影 | 工作"
)


def draw_rare_openers(rng: random.Random) -> list[Opener]:
    """Openers for the kinds of text that a draft model forgets while it learns English prose.

    Chinese has more of them than other languages, since a small model spells it in pieces of characters.
    """
    pick = rng.choice
    chinese = [pick(_CHINESE_QUESTIONS) + pick(_CHINESE_SUBJECTS) for _ in range(3)]
    code = [pick(_CODING).format(pick(_LANGUAGES)) for _ in range(4)]
    return list(map(Opener, [*chinese, pick(_EUROPEAN_QUESTIONS), *code]))


def draw_opener(rng: random.Random) -> Opener:
    pick = rng.choice
    subject, language = pick(_SUBJECTS), pick(list(_FOREIGN))
    shares = {
        Opener(pick(_QUESTIONS)): 15,
        Opener(f"A question about {subject}. {pick(_QUESTIONS)}"): 20,
        Opener(pick(_WRITING)): 12,
        Opener(pick(_CODING).format(pick(_LANGUAGES))): 12,
        Opener(pick(_SUMS).format(name=pick(_NAMES), n=rng.randint(2, 120))): 16,
        Opener(f"Translate from {language} into English: {pick(_FOREIGN[language])}"): 5,
        Opener(f"Read this {pick(_TEXTS)} about {subject}.\n\n{pick(_TEXT_STARTS)}", pick(_TASKS)): 20,
    }
    return rng.choices(list(shares), list(shares.values()))[0]
