"""The same two rows as people save them, and a PLY header with more than vertices."""

ROWS = [[1.5, -2.25, 3000], [4, 1234.5, 0.125]]
BODY = "1.5,-2.25,3000\n4,1234.5,0.125\n"
PLAIN = "x,y,z\n" + BODY
SEMICOLONS = PLAIN.replace(",", ";")
SPACES = BODY.replace(",", " ")

SPELLINGS = {
    "plain": PLAIN,
    "no header": BODY,
    "no last line end": PLAIN[:-1],
    "semicolons": SEMICOLONS,
    "tabs": PLAIN.replace(",", "\t"),
    "two tabs": BODY.replace(",", "\t\t"),
    "aligned with tabs": "1.5\t\t-2.25\t3000\n4\t1234.5\t0.125\n",
    "pipes": PLAIN.replace(",", "|"),
    "spaces": SPACES,
    "aligned": "    x        y     z\n  1.5    -2.25  3000 \n    4\t1234.5 0.125\n",
    "comma and space": PLAIN.replace(",", ", "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas and spaces": SPACES.replace(".", ","),
    "decimal commas in quotes": 'x,y,z\n"1,5","-2,25",3000\n4,"1234,5","0,125"\n',
    "thousands": 'x,y,z\n1.5,-2.25,"3,000"\n4,"1,234.5",0.125\n',
    "thousands with points": "x;y;z\n1,5;-2,25;3.000\n4;1.234,5;0,125\n",
    "thousands with spaces": "x\ty\tz\n1,5\t\u22122,25\t3 000\n4\t1\xa0234,5\t0,125\n",
    "exponents": "1.5E+00,-225e-2,+3e3\n4.,1234.5,.125\n",
    "byte-order mark": "\ufeff" + PLAIN,
    "byte-order mark and no header": "\ufeff" + BODY,
    "UTF-16": PLAIN.encode("utf-16"),
    "Windows-1252": ("H\xf6he\n" + PLAIN).encode("cp1252"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "quoted": '"X","Y","Z"\n"1.5","-2.25","3000"\n"4","1234.5","0.125"\n',
    "units": "X (m) Y (m) Z [m]\n" + SPACES,
    "a row of units": "x,y,z\nm,m,m\n" + BODY,
    "another order": "z,x,y\n3000,1.5,-2.25\n0.125,4,1234.5\n",
    "another order in a comment": "# z x y\n# metres\n3000,1.5,-2.25\n0.125,4,1234.5\n",
    "CloudCompare": "//X,Y,Z\n2\n" + BODY,
    "titles": "Survey 3 of 5,,\nsep=,\n2024,01,02,x\n,,\n" + PLAIN,
    "title and no header": "Scan 3 of 5\n\n" + SPACES,
    "comments": "# made by hand\n1.5 -2.25 3000 # first\n// 7 8 9\n% more\n4 1234.5 0.125\n#\n",
    "empty rows": "x,y,z\n\n1.5,-2.25,3000\n,,\n \n4,1234.5,0.125\n,,\n\n\x1a",
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "trailing separators below the header": "x,y,z\n" + BODY.replace("\n", ",,\n"),
    "joined files": "x,y,z\n1.5,-2.25,3000\nx,y,z\n4,1234.5,0.125\n",
    "a count": "2\n" + SPACES,
    "a count for each scan": "1\n1.5 -2.25 3000\n1\n4 1234.5 0.125\n",
    "labels": 'id,x,y,z,note\nP1,1.5,-2.25,3000,"a, b\nand ""c"""\nP2,4,1234.5,0.125,#ff0000\n',
    "labels and no header": "P1 1.5 -2.25 3000 tree\nP2 4 1234.5 0.125 car\n",
    "pandas": ",x,y,z\n0,1.5,-2.25,3000\n1,4,1234.5,0.125\n",
    "pandas without names": ",0,1,2\n0,1.5,-2.25,3000\n1,4,1234.5,0.125\n",
    "pandas without names or index": "0,1,2\n1.5,-2.25,3000.0\n4.0,1234.5,0.125\n",
    "pandas with spaces": " x y z\n0 1.5 -2.25 3000\n1 4 1234.5 0.125\n",
    "a title that ends with the axes": "# points as x y z\n" + SPACES,
    "R": '"x" "y" "z"\n"1" 1.5 -2.25 3000\n"2" 4 1234.5 0.125\n',
}

MESH = """ply
format {} 1.0
comment caf\xe9
element face 2
property list uchar int vertex_indices
element camera 1
property double focal
element vertex 2
property double x
property double y
property double z
property uchar red
element edge 1
property int a
end_header
"""
