"""Builds `.xlsx` workbooks in memory."""

import io

import openpyxl


def build_workbook(rows_by_sheet, number_format=None, hidden_sheets=()):
    """`number_format` applies to every cell that has a number."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden_sheets else "visible"
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row):
            if number_format and isinstance(cell.value, int | float):
                cell.number_format = number_format
    output = io.BytesIO()
    workbook.save(output)
    return output.getvalue()
