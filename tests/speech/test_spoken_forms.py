"""The words that a voice is given for numbers, abbreviations, addresses and markup."""

import pytest

from omnistage_runtime.engines.tts.phrases import phrases

FORMS = """
$12.50 → twelve dollars and fifty cents
$3.5M → three point five million dollars
€30 → thirty euros
£1.01 → one pound and one penny
$0.99 → ninety-nine cents
-$4 → minus four dollars
¥1.5B → one point five billion yen
₹5 crore → five crore rupees
€1.234,56 → one thousand two hundred thirty-four euros and fifty-six cents
30 CHF → thirty Swiss francs
$20 CAD → twenty Canadian dollars
$3-5M → three to five million dollars
a $5 bill → a five dollar bill
$50k/yr → fifty thousand dollars per year
$2,000,000,000,000 → two trillion dollars
555-867-5309 → five five five, eight six seven, five three zero nine
+44 20 7946 0958 → plus four four, two zero, seven nine four six, zero nine five eight
555-0100, not 500-1000 → five five five, zero one zero zero, not five hundred to one thousand
+33 1 23 45 67 89 → plus three three, one, two three, four five, six seven, eight nine
1-800-FLOWERS → one, eight zero zero-FLOWERS
6 ft 2 in → six feet two inches
a 27" screen → a twenty-seven inch screen
"I am 27" he said → "I am twenty-seven" he said
9.8 m/s² → nine point eight meters per second squared
5 €/kg → five euros per kilogram
from 1100 to 1250 → from eleven hundred to twelve fifty
WWII → World War two
call 911 → call nine one one
03/04/2025 → March fourth, twenty twenty-five
25/12/2024 → December twenty-fifth, twenty twenty-four
2025-03-04 → March fourth, twenty twenty-five
Tue, Mar. 4 → Tuesday, March fourth
the 4th of July → the fourth of July
1984 → nineteen eighty-four
1984 people → one thousand nine hundred eighty-four people
in 1066 → in ten sixty-six
the 1990s and '80s → the nineteen nineties and eighties
1939–1945 → nineteen thirty-nine to nineteen forty-five
9:05 a.m. today → nine oh five AM today
9am-5pm → nine AM to five PM
10:00 → ten o'clock
1/2 → one half
2 3/4 cups → two and three quarters cups
1½ → one and a half
24/7 → twenty-four seven
21st → twenty-first
10-12.5% → ten to twelve point five percent
-5°C → minus five degrees Celsius
1 ft or 60 km/h → one foot or sixty kilometers per hour
2 tbsp. sugar → two tablespoons sugar
5 in the box → five in the box
v2.0 → version two point zero
Python 3.11.2 → Python three point eleven point two
GPT-4 → GPT-four
Chapter IV → Chapter four
Henry VIII → Henry the eighth
World War I was over → World War one was over
an IV drip → an I V drip
Baker St. → Baker Street.
Dr. Lee left Oak Dr. Then St. Paul → Doctor Lee left Oak Drive. Then Saint Paul
On Monday Dr. Lee came → On Monday Doctor Lee came
see No. 5, e.g. Fig. 3 → see number five, for example figure three
jo_doe@example.com → jo underscore doe at example dot com
https://example.com/a_b.html. → example dot com slash a underscore b dot html.
a * b and 3 < 5 → a times b and three less than five
$5-$10 million → five to ten million dollars
$80K–$120K → eighty thousand to one hundred twenty thousand dollars
$1.50-$2 → one dollar and fifty cents to two dollars
Let $x + 1$ be $2 → Let x plus one be two dollars
a 401(k) or 401k → a four oh one K or four oh one K
call or text 988 → call or text nine eight eight
text 741741 → text seven four one seven four one
ext. 204 → extension two zero four
FY2025 → FY twenty twenty-five
9/10 dentists → nine out of ten dentists
I give it 8/10 → I give it eight out of ten
120/80 mmHg → one hundred twenty over eighty millimeters of mercury
250 mg/5 mL → two hundred fifty milligrams per five milliliters
1h 30m or 2m05s → one hour thirty minutes or two minutes five seconds
UTC-5 → UTC minus five
40° N, 74° W → forty degrees north, seventy-four degrees west
Chapters I–IV → Chapters one to four
Acme Co. Ltd. sells → Acme Company Limited sells
N/A and/or none → not applicable and or none
350 5th Ave NW, Apt 4B → three hundred fifty, fifth Avenue northwest, apartment four B
10.0.0.1:8080 → one zero dot zero dot zero dot one port eight zero eight zero
Settings > Privacy → Settings then Privacy
10<sup>6</sup> → ten to the power of six
the 1<sup>st</sup> → the first
from $100 to $2M → from one hundred dollars to two million dollars
"""

MARKUP = [
    (
        "Please read [the install guide](https://example.com/docs/install.html) first.",
        "Please read the install guide first.",
    ),
    ("**1. Boil** the water", "one, Boil the water"),
    ("| Item | Qty |\n|---|--:|\n| Eggs | 12 |\n", "Item, Qty. Eggs, twelve."),
    ("Item | Qty\n--- | ---\nIce | -3\n", "Item, Qty Ice, minus three."),
    ("a<style>p {}</style> <script> tag", "a script tag"),
    ("one<br>two", "one two"),
    ('<p class="a">A <b>bo</b>ld<!-- c --></p><img src="x" alt="dog">', "A bold. dog"),
    ("R&amp;D&nbsp;costs &#36;5", "R and D costs five dollars"),
    ('[![a cat](c.png)](https://e.org/a_(b) "Title")', "a cat"),
    ("See [it][1].\n\n[1]: https://example.com", "See it."),
    ("- [x] *done*\n  * ~~old~~\n2) next\n> quote", "done. old. two, next. quote"),
    ("Title\n=====\n## Two ##\n", "Title Two."),
    ("Use `<br>`:\n```python\nx = a[0]\n```\n", "Use br: x equals a zero"),
    ("Hi 👨‍👩‍👧 there ✅", "Hi there"),
    # These only look like markup.
    ("snake_case_name and *args", "snake case name and args"),
    ("if a<b and c>d", "if a less than b and c greater than d"),
    ("List<String> and m[i][j] and f[k](event)", "List String and m i j and f k(event)"),
    ("[Note]: hello", "Note: hello"),
]


def said(text, language="en_US"):
    found = list(phrases([text], language))
    assert found == list(phrases(text, language))
    return " ".join(phrase.said for phrase in found).strip()


@pytest.mark.parametrize(
    ("written", "words"), [line.split(" → ") for line in FORMS.strip().splitlines()] + MARKUP
)
def test_english(written, words):
    assert said(written) == words


def test_ordinary_words_that_look_like_abbreviations_or_numerals_stay():
    text = "No. I sat in the sun. Come in. I told Henry I would MIX it with vitamin D, Malcolm X."
    assert said(text) == text


@pytest.mark.parametrize(
    ("language", "written", "words"),
    [
        ("en_GB", "03/04/2025", "the third of April, twenty twenty-five"),
        ("eng", "$2", "two dollars"),
        ("de_DE", "Am 3. Mai: **12,50 €**", "Am dritten Mai: zwölf Euro fünfzig Cent"),
        ("deu", "jo_doe@example.com", "jo Unterstrich doe at example Punkt com"),
        ("fr_FR", "M. Roy a vu 5 % de la mer.", "monsieur Roy a vu cinq pour cent de la mer."),
        ("es", "2 kg a las 14:30", "Dos kilogramos a las catorce y treinta"),
        ("it", "03/04/2025", "tre aprile duemilaventicinque"),
        ("pt_BR", "R$ 12,50", "doze reais e cinquenta centavos"),
    ],
)
def test_other_languages_and_regions(language, written, words):
    assert said(written, language) == words


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("pt", "1/2, 5 mph, ₹20, CHF 5, $2.50"),
        ("es", "5 CHF"),
        ("pl_PL", "$12.50 & 3 < 5, St. IV"),
        (None, "1/2 kg"),
        ("ko", "배송은 3~5일"),
    ],
)
def test_what_is_not_covered_gets_no_english_words(language, text):
    assert said(f"**{text}**", language) == text
